"""TRL's trainers and `Seq2SeqTrainer`, against the same trainer without hooks."""

import json

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from hookcore import ConfigError
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step
from hookcore.hooks import EarlyStopHook, MetricHook, ModelEmaHook, ValLossHook

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghi"]
KINDS = ["sft", "dpo", "grpo", "seq2seq"]
TIMES = ("runtime", "per_second", "step_time", "preparation_time")


def tokenizer():
    words = Tokenizer(models.WordLevel({it: at for at, it in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_attention_heads=2, attention_dropout=0.1, **sizes, **ids
    )
    return transformers.LlamaForCausalLM(config)


def texts(count, seed):
    draw = np.random.default_rng(seed)
    return [" ".join(draw.choice(WORDS[3:], draw.integers(2, 7))) + " " for _ in range(count)]


def examples(kind, count, seed):
    first, second, third = (texts(count, seed + it) for it in range(3))
    if kind == "seq2seq":
        inputs, labels = (tokenizer()(it)["input_ids"] for it in (first, second))
        return Dataset.from_dict({"input_ids": inputs, "labels": labels})
    columns = {
        "sft": {"text": first},
        "dpo": {"prompt": first, "chosen": second, "rejected": third},
    }
    return Dataset.from_dict(columns.get(kind, {"prompt": first}))


def count_of_a(completions, **_):
    return [float(it.count("a")) for it in completions]


def build(kind, folder, count=16, compute_metrics=None, **options):
    """Batches of 4. It logs after each second step, and evaluates after each epoch."""
    options = {
        **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], 4),
        "num_train_epochs": 2,
        "logging_steps": 2,
        "learning_rate": 0.02,
        "bf16": False,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
        "activation_checkpointing": False,
        **options,
    }
    data = {"train_dataset": examples(kind, count, 0), "eval_dataset": examples(kind, 6, 10)}
    common = {"processing_class": tokenizer(), **data}
    if kind == "sft":
        host = trl.SFTTrainer(language_model(), trl.SFTConfig(str(folder), **options), **common)
    elif kind == "dpo":
        arguments = trl.DPOConfig(str(folder), **options)
        host = trl.DPOTrainer(language_model(), language_model(), arguments, **common)
    elif kind == "grpo":
        options |= {"num_generations": 2, "max_completion_length": 4, "num_train_epochs": 1}
        arguments = trl.GRPOConfig(str(folder), **options)
        host = trl.GRPOTrainer(language_model(), count_of_a, arguments, **common)
    else:
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
        options |= {"predict_with_generate": True, "generation_max_length": 4}
        host = transformers.Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config),
            transformers.Seq2SeqTrainingArguments(str(folder), **options),
            transformers.DataCollatorForSeq2Seq(tokenizer()),
            compute_metrics=compute_metrics,
            **common,
        )
    host.accelerator.free_memory = list  # its garbage collection outlasts the job
    return host


def logs_of(host):
    """By step and name, without times."""
    return {
        (entry["step"], name): it
        for entry in host.state.log_history
        for name, it in entry.items()
        if not name.endswith(TIMES) and name not in ("step", "epoch")
    }


def weights_of(host):
    return {name: it.numpy() for name, it in host.model.state_dict().items()}


def sample(trainer):
    prompt = torch.tensor([[3, 4]])
    return trainer.model.generate(prompt, do_sample=True, max_new_tokens=3).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_hooks_that_watch_change_no_weight_and_no_number_and_see_all(kind, tmp_path):
    (alone := build(kind, tmp_path / "alone")).train()
    host = build(kind, tmp_path / "hooks")
    with torch.random.fork_rng():
        batches = list(host.get_eval_dataloader())[:1]
    hooks = [
        ValLossHook(batches, every=3, label="fixed"),
        On(after_val_epoch=sample, before_val_iter=lambda _: torch.rand(1)),
        On(before_update=lambda it: it.log({"norm": it.grad_norm()})),
        at_step(1, lambda it: it.request_eval()),
    ]
    callback = HookCallback(hooks, work_dir=tmp_path / "run").attach(host)
    host.train()
    equal(weights_of(host), weights_of(alone))
    wanted, found = logs_of(alone), logs_of(host)
    equal({key: found[key] for key in wanted}, wanted)

    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    rows, history = {it["step"]: it for it in map(json.loads, lines)}, callback.trainer.history
    for (step, name), value in wanted.items():
        ours = f"val/{name[5:]}" if name.startswith("eval_") else f"train/{name}"
        if name not in ("loss", "train_loss", "total_flos") and value is not None:
            in_history = history[ours][history.steps[ours].index(step)]
            close([rows[step][ours], in_history], [value, value], f"{ours} at step {step}")
    assert callback.trainer.metrics.samples() == 32


def test_dpo_stops_early_on_its_reward_margin(tmp_path):
    (alone := build("dpo", tmp_path / "alone", num_train_epochs=5)).train()
    margins = [it for (_, name), it in logs_of(alone).items() if name == "eval_rewards/margins"]
    epochs = next(at + 1 for at in range(1, 5) if margins[at] <= max(margins[:at]))
    host = build("dpo", tmp_path / "hooks", num_train_epochs=5)
    HookCallback([EarlyStopHook("val/rewards/margins", "max", patience=1)]).attach(host)
    assert host.train().global_step == 4 * epochs < 20


def test_a_monitor_can_follow_what_the_host_logs_less_often_than_each_epoch(tmp_path):
    stop = EarlyStopHook("train/mean_token_accuracy", "max", patience=9)
    host = build("sft", tmp_path, logging_steps=6)
    HookCallback([stop]).attach(host)
    host.train()
    assert stop.best == logs_of(host)[6, "mean_token_accuracy"]


@pytest.mark.parametrize(
    ("kind", "options"), [("dpo", {}), ("sft", {"padding_free": True, "max_length": None})]
)
def test_samples_are_examples_however_they_are_collated(kind, options, tmp_path):
    host = build(kind, tmp_path, count=10, eval_strategy="no", **options)
    counts = On(after_train_iter=lambda it: it.metrics.samples())
    HookCallback([counts]).attach(host)
    host.train()
    assert counts.seen == [4, 8, 10, 14, 18, 20]


def test_a_metric_gets_what_compute_metrics_gets(tmp_path):
    def keep(*arrays):
        seen.append(arrays)
        return 0.0

    seen = []
    host = build("seq2seq", tmp_path, compute_metrics=lambda it: {"n": keep(*it)})
    HookCallback([MetricHook(keep, ("logits", "labels"), name="m")]).attach(host)
    assert host.evaluate()["eval_m"] == 0
    equal(*map(list, seen))
    assert (seen[0][1] == -100).any()


@pytest.mark.parametrize("modes", ["val", "train"])
def test_a_metric_gets_logits_that_the_host_alone_would_not_keep(modes, tmp_path):
    (alone := build("sft", tmp_path / "alone")).train()
    shapes = MetricHook(lambda *it: list(it[0].shape), ("logits", "labels"), name="n", modes=modes)
    callback = HookCallback([shapes]).attach(host := build("sft", tmp_path / "hooks"))
    host.train()
    sizes = [callback.trainer.history[f"{modes}/n/{axis}"][-1] for axis in (0, 2)]
    assert sizes == [6 if modes == "val" else 16, len(WORDS)]
    wanted, found = logs_of(alone), logs_of(host)
    equal([weights_of(host), {it: found[it] for it in wanted}], [weights_of(alone), wanted])


def test_an_output_that_the_host_does_not_have_gets_advice_for_that_host(tmp_path):
    HookCallback([MetricHook(len, "logits", name="n")]).attach(host := build("grpo", tmp_path))
    with pytest.raises(ConfigError, match="logits that prediction_step gives"):
        host.evaluate()


def test_the_model_that_is_saved_is_the_one_that_was_scored(tmp_path):
    (alone := build("sft", tmp_path / "alone")).train()
    HookCallback([ModelEmaHook(0.9)]).attach(host := build("sft", tmp_path, save_strategy="epoch"))
    host.train()
    score = host.evaluate()["eval_loss"]
    host.save_model(str(tmp_path / "result"))
    scores = {}
    for name in ("result", "checkpoint-8"):
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / name)
        (plain := build("sft", tmp_path / "plain")).model.load_state_dict(loaded.state_dict())
        scores[name] = plain.evaluate()["eval_loss"]
    close(scores, {"result": score, "checkpoint-8": alone.evaluate()["eval_loss"]})
    assert abs(scores["result"] - scores["checkpoint-8"]) > 1e-3
