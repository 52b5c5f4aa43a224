import numpy as np
import pytest
import torch
import transformers

from hookcore import ConfigError
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On
from hookcore.hooks import MetricHook, ModelEmaHook


@pytest.fixture
def make(jobs, tmp_path):
    return lambda hooks=None, name="a", **more: jobs.TransformersJob(tmp_path / name, hooks, **more)


def logged(host, name):
    return {it["step"]: it[name] for it in host.state.log_history if name in it}


def test_metrics_go_both_ways(make):
    losses = On(after_train_iter=lambda it: it.metrics.latest("train/loss"))
    logs = On(
        before_update=lambda it: it.log({"norm": it.grad_norm()}),
        after_val_epoch=lambda it: it.log({"val/score": -it.step}),
    )
    best = {"metric_for_best_model": "score", "save_every": "epoch"}
    host = make([losses, logs], logging_steps=1, accumulate=2, clip=0.01, **best).fit().host
    close(logged(host, "norm"), logged(host, "grad_norm"))
    close(list(logged(host, "loss").values()), losses.seen)
    assert (logged(host, "eval_score"), host.state.best_global_step) == ({3: -3, 6: -6}, 3)


def test_a_language_models_loss_is_weighted_by_its_tokens(tmp_path):
    def train(hooks):
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        tokens = torch.randint(11, (8, 8))
        data = [
            {"input_ids": it, "labels": it.masked_fill(torch.arange(8) > 1 + at % 5, -100)}
            for at, it in enumerate(tokens)
        ]
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            train_sampling_strategy="sequential",
            use_cpu=True,
        )
        host = transformers.Trainer(model, arguments, train_dataset=data)
        callback = hooks is not None and HookCallback(hooks).attach(host)
        host.train()
        return host, callback

    alone, _ = train(None)
    host, callback = train([On(before_train_iter=lambda it: None)])
    assert all(map(torch.equal, host.model.parameters(), alone.model.parameters()))
    first, second = logged(alone, "loss").values()  # of 14 and 15 labels
    close(callback.trainer.history["train/loss"], [(14 * first + 15 * second) / 29])


def test_gradients_are_unscaled_in_fp16(make):
    def run(hooks, scaled=True):
        job = make(hooks, epochs=1, clip=0.1)
        if scaled:  # accelerate offers fp16 only on an accelerator
            accelerator = job.host.accelerator
            accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(job.optimizer)
        return job.fit()

    plain, scaled = (On(before_update=lambda it: it.grad_norm()) for _ in range(2))
    run([plain], scaled=False)
    equal(run([scaled]).weights(), run(None).weights())
    close(scaled.seen, plain.seen)


def test_a_hooks_files_are_in_the_checkpoint_and_are_pruned_with_it(make):
    write = On(before_checkpoint=lambda it, folder: (folder / "note").write_text(str(it.step)))
    run = make([write], save_every=5, save_total_limit=2).fit()
    notes = {step: (it / "note").read_text() for step, it in run.checkpoints().items()}
    assert notes == {10: "10", 12: "12"}


def test_the_best_model_that_the_host_loads_is_not_hidden_by_the_average(make):
    last = On(after_run=lambda it: it.get_weights())
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_every": "epoch"}
    run = make([ModelEmaHook(0.5), last], metric_for_best_model="loss", **best).fit()
    equal(last.seen, [make(name="b").fit().weights()])
    close(run.evaluate(), make(name="c", epochs=1).fit().evaluate())


def test_the_hosts_own_early_stopping_ends_the_run(make):
    stopper, ended = transformers.EarlyStoppingCallback(1), On(after_run=lambda it: it.step)
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "callbacks": [stopper]}
    run = make([ended], epochs=9, eval_strategy="steps", eval_steps=4, **options).fit()
    assert ended.seen == [run.host.state.global_step] < [54]
    assert run.trainer.history.steps["val/loss"] == list(logged(run.host, "eval_loss"))


def test_eval_on_start_counts_once(make):
    first = make([], eval_on_start=True, save_every="epoch").fit()
    resumed = make([], "b", eval_on_start=True).fit(first.checkpoints()[6])
    assert [it.trainer.history.steps["val/loss"] for it in (first, resumed)] == [[0, 6, 12]] * 2


def test_training_outputs_and_predictions_reach_hooks(make, jobs):
    count = MetricHook(
        lambda logits, labels: len(logits), ("logits", "labels"), name="n", modes="train"
    )
    predicted = On(after_predict_iter=lambda it: it.to_numpy(it.outputs))
    run = make([count, predicted], accumulate=4).fit()
    assert run.trainer.history["train/n"] == [24, 24]
    equal(run.predict().predictions, np.concatenate(predicted.seen))


def test_a_stream_has_epochs_that_end_with_its_data(make, jobs):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(jobs.TRAIN)

    ends = On(after_train_epoch=lambda it: it.step)
    run = make([ends], max_steps=8, shuffle=True)
    run.host.train_dataset = Stream()
    assert (run.fit().trainer.step, ends.seen) == (8, [6])


def test_it_must_be_attached_once(make):
    with pytest.raises(ConfigError, match=r"attach\(trainer\)"):
        make(callbacks=[HookCallback()]).fit()
    with pytest.raises(ConfigError, match="one HookCallback"):
        HookCallback().attach(make([]).host)
    with pytest.raises(ConfigError, match="another Trainer"):
        make([]).callback.attach(make().host)
