"""Hugging Face's folders in and out, with what transformers and peft themselves write and read."""

import json
import os
import shutil
import warnings

import lightning
import optuna
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from hookcore import CheckpointError, ConfigError, HookcoreWarning
from hookcore._cli import main
from hookcore.backends.torch import Trainer
from hookcore.backends.torch.lightning import HookCallback as LightningCallback
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance._fixtures import On
from hookcore.hooks import GenerateHook, ModelEmaHook, OptunaHook, SavePretrainedHook

WORDS = ["<eos>", "<unk>", *"abcdefghijklmn"]
TOKENS = torch.arange(2, 14).reshape(2, 6)
DATA = [{"input_ids": it, "labels": it} for it in TOKENS] * 2
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False),
    "dora and a head": lambda: peft.LoraConfig(
        r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"]
    ),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    "prompts": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def language_model(seed, kind="llama", **options):
    torch.manual_seed(seed)
    if kind != "gpt2":
        options = {"intermediate_size": 8, "num_key_value_heads": 2, **options}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES, **options))


def adapted(seed, kind="lora"):
    base = language_model(0)
    torch.manual_seed(seed)
    return peft.get_peft_model(base, ADAPTERS[kind]())


def tokenizer():
    words = Tokenizer(models.WordLevel({it: at for at, it in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def loaded(model, path, **options):
    Trainer(model, None, None).load_weights(path, **options)
    return model


def train(model, folder, *hooks, **options):
    arguments = hf.TrainingArguments(
        folder / "out",
        max_steps=4,
        save_steps=2,
        learning_rate=0.1,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    host = hf.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)
    if hooks:
        HookCallback(hooks, work_dir=folder / "run").attach(host)
    host.train()
    return model


def averaging_by_hand(model):
    """A hook that keeps the average that `ModelEmaHook(0.5)` should have, and its model."""
    average = {k: it.detach().clone() for k, it in model.named_parameters() if it.requires_grad}

    def update(_):
        for name, it in average.items():
            it.lerp_(model.get_parameter(name).detach(), 0.5)

    def with_average(other):
        other.load_state_dict(average, strict=False)
        return other

    return On(after_train_iter=update), with_average


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 2}), ("gpt2", {})],
)
def test_a_sharded_folder_loads(kind, options, tmp_path):
    saved = language_model(0, kind, **options)
    # As on the hub, gpt2's names lack the head's prefix. Mixtral's experts are stored one by one.
    (saved.transformer if kind == "gpt2" else saved).save_pretrained(tmp_path, max_shard_size=600)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = language_model(1, kind, **options)
    before = torch.get_rng_state()
    assert torch.equal(logits(loaded(model, tmp_path)), logits(saved))
    assert torch.equal(torch.get_rng_state(), before)
    assert main(["export", str(tmp_path), str(out := tmp_path / "one/file.safetensors")]) == 0
    assert torch.equal(logits(loaded(language_model(2, kind, **options), out)), logits(saved))


def test_a_new_head_is_left_as_it_is(tmp_path):
    saved = language_model(0)
    saved.save_pretrained(tmp_path)
    model = hf.AutoModelForSequenceClassification.from_config(saved.config)
    head = model.score.weight.detach().clone()
    with pytest.raises(CheckpointError, match=r"missing: score\.weight"):
        loaded(model, tmp_path)
    with pytest.warns(HookcoreWarning, match=r"score\.weight"):
        loaded(model, tmp_path, strict=False)
    assert torch.equal(model.score.weight, head)
    assert torch.equal(model.model.embed_tokens.weight, saved.model.embed_tokens.weight)


@pytest.mark.parametrize("kind", [None, *ADAPTERS])
def test_a_checkpoint_of_transformers_and_its_average(kind, tmp_path):
    def build(seed):
        return adapted(seed, kind) if kind else language_model(seed, tie_word_embeddings=True)

    raw = train(build(0), tmp_path / "alone")
    by_hand, with_average = averaging_by_hand(model := build(0))
    train(model, tmp_path, ModelEmaHook(0.5), by_hand, SavePretrainedHook(tokenizer()))
    checkpoint, wanted = tmp_path / "out/checkpoint-4", logits(with_average(build(0)))
    assert not torch.allclose(wanted, logits(raw))
    for path in (checkpoint, checkpoint.parent, next(checkpoint.glob("*.safetensors"))):
        assert torch.equal(logits(loaded(build(1), path)), logits(raw))
    torch.testing.assert_close(logits(loaded(build(1), checkpoint, ema=True)), wanted)

    [file] = (exported := shutil.copytree(checkpoint, tmp_path / "copy")).glob("*.safetensors")
    assert main(["export", "--ema", str(checkpoint), str(file)]) == 0
    assert main(["export", "--ema", str(exported), str(file)]) == 1
    for folder in (exported, tmp_path / "run/pretrained"):
        if kind:
            found = peft.PeftModel.from_pretrained(language_model(0), folder)
        else:
            found = hf.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(logits(found), wanted)
    assert load_file(folder / file.name).keys() == load_file(checkpoint / file.name).keys()
    assert hf.AutoTokenizer.from_pretrained(folder)("a b").input_ids == [2, 3]


def test_the_average_of_a_model_that_is_stored_under_other_names(tmp_path):
    def build(seed):
        return language_model(seed, "mixtral", num_local_experts=2)

    by_hand, with_average = averaging_by_hand(model := build(0))
    train(model, tmp_path, ModelEmaHook(0.5), by_hand)
    wanted, out = logits(with_average(build(0))), tmp_path / "new/model.safetensors"
    torch.testing.assert_close(logits(loaded(build(1), tmp_path / "out", ema=True)), wanted)
    assert main(["export", "--ema", str(tmp_path / "out"), str(out)]) == 0
    model.config.save_pretrained(out.parent)
    torch.testing.assert_close(logits(hf.AutoModelForCausalLM.from_pretrained(out.parent)), wanted)


def test_adapters_in_other_forms(tmp_path):
    saved = peft.get_peft_model(language_model(0), ADAPTERS["lora"](), adapter_name="mine")
    saved.save_pretrained(tmp_path / "named", safe_serialization=False)
    assert torch.equal(logits(loaded(adapted(1), tmp_path / "named")), logits(saved))
    native = language_model(0)
    native.add_adapter(ADAPTERS["lora"]())
    assert torch.equal(logits(loaded(native, tmp_path / "named/mine")), logits(saved))
    language_model(5).save_pretrained(tmp_path / "base")
    with pytest.warns(HookcoreWarning, match="lora_A"):
        model = loaded(adapted(1), tmp_path / "base", strict=False)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(language_model(5)))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapted(0).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="get_peft_model"):
        loaded(language_model(0), tmp_path)
    with pytest.raises(CheckpointError, match="needs a checkpoint"):
        loaded(adapted(1), tmp_path, ema=True)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_alpha=32)
    with pytest.raises(CheckpointError, match="lora_alpha is 8, and the model's is 32"):
        loaded(peft.get_peft_model(language_model(0), config), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({k: it for k, it in load_file(file).items() if "lora_A" in k}, file)
    with pytest.raises(CheckpointError, match=r"missing: .*lora_B"):
        loaded(adapted(1), tmp_path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return (self.w * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_average_in_a_checkpoint_of_lightning_loads_without_running_its_code(tmp_path):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    host = lightning.Trainer(
        max_epochs=1, callbacks=[LightningCallback([ModelEmaHook(0.5)])], accelerator="cpu", **quiet
    )
    with warnings.catch_warnings(action="ignore"):
        host.fit(Line(), torch.utils.data.DataLoader(torch.ones(2)))
    host.save_checkpoint(file := tmp_path / "last.ckpt")
    stored = torch.load(file, weights_only=False)
    torch.save({**stored, "hyper_parameters": Trap(tmp_path / "ran")}, file)
    assert loaded(Line(), file).w.item() == pytest.approx(-0.2)
    assert loaded(Line(), file, ema=True).w.item() == pytest.approx(-0.125)
    assert main(["export", "--ema", str(file), str(out := tmp_path / "w.safetensors")]) == 0
    assert load_file(out)["w"].item() == pytest.approx(-0.125)

    language_model(0).save_pretrained(tmp_path / "folder")
    torch.save(Trap(tmp_path / "ran"), tmp_path / "folder/hookcore.pt")
    with pytest.raises(CheckpointError, match="cannot be read"):
        loaded(language_model(0), tmp_path / "folder", ema=True)
    assert not (tmp_path / "ran").exists()


def test_the_saved_model_is_the_hosts_best(tmp_path):
    score = On(after_val_epoch=lambda it: it.log({"val/score": -it.step}))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    hooks = [score, SavePretrainedHook()]
    train(language_model(0), tmp_path, *hooks, eval_strategy="steps", eval_steps=2, **best)
    saved, second, last = (
        load_file(tmp_path / it / "model.safetensors")["lm_head.weight"].tolist()
        for it in ("run/pretrained", "out/checkpoint-2", "out/checkpoint-4")
    )
    assert saved == second != last
    assert not (tmp_path / "run/set-aside").exists()


def test_a_pruned_trial_saves_the_hosts_best_too(tmp_path):
    pruner = optuna.pruners.ThresholdPruner(lower=-3)
    trial = optuna.create_study(pruner=pruner).ask()
    score = On(after_val_epoch=lambda it: it.log({"val/score": -it.step}))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    hooks = [score, OptunaHook(trial, "val/score"), ModelEmaHook(0.5), SavePretrainedHook()]
    with pytest.raises(optuna.TrialPruned, match="step 4"):
        train(language_model(0), tmp_path, *hooks, eval_strategy="steps", eval_steps=2, **best)
    saved = loaded(language_model(1), tmp_path / "run/pretrained")
    scored = loaded(language_model(1), tmp_path / "out/checkpoint-2", ema=True)
    assert torch.equal(logits(saved), logits(scored))


def test_generating_inside_transformers(tmp_path):
    words, options = tokenizer(), {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": True}
    words.chat_template = "{% for it in messages %}{{ it.content }} {% endfor %}"
    hook = GenerateHook(["a b", [{"role": "user", "content": "c d e"}]], words, 2, **options)
    model = train(language_model(0, "gpt2"), tmp_path, hook)
    assert torch.equal(logits(model), logits(train(language_model(0, "gpt2"), tmp_path / "alone")))
    torch.manual_seed(0)
    rows = [model.generate(torch.tensor([it]), **options)[0] for it in ([2, 3], [4, 5, 6])]
    meta = json.loads((tmp_path / "run/train_probe/step-4/meta.json").read_text())
    texts = [words.decode(it, skip_special_tokens=True) for it in rows]
    assert meta["probes"]["generated"]["values"] == [texts]


def test_what_cannot_work_is_refused_before_training(tmp_path):
    steps = On(after_train_iter=lambda it: it.step)
    with pytest.raises(ConfigError, match="tempreature"):
        train(language_model(0), tmp_path, GenerateHook("a", tokenizer(), tempreature=1), steps)
    assert steps.seen == []
    for folder in ("", ".", "../up", "/root", "checkpoints", None):
        with pytest.raises(ConfigError, match="folder"):
            SavePretrainedHook(folder=folder)
    with pytest.raises(ConfigError, match="folder='final'"):
        SavePretrainedHook("final")


def test_pruning_inside_transformers(tmp_path):
    def objective(trial):
        hooks = OptunaHook(trial, "val/loss"), steps
        train(language_model(0), tmp_path, *hooks, eval_strategy="steps", eval_steps=1)

    steps = On(after_train_iter=lambda it: it.step)
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=1))
    study.optimize(objective, 1)
    assert (study.trials[0].state.name, steps.seen) == ("PRUNED", [1, 2])
