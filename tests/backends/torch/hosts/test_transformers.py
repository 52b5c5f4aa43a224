import numpy as np
import pytest
import torch
import transformers

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step
from hookcore.hooks import CheckpointHook, EvalHook, MetricHook, ModelEmaHook

IS_VERSION_4 = transformers.__version__.startswith("4.")
ROUNDED = 1e-4  # version 4 logs the loss with four decimals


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
    close(list(logged(host, "loss").values()), losses.seen, tolerance=ROUNDED)
    assert (logged(host, "eval_score"), host.state.best_global_step) == ({3: -3, 6: -6}, 3)


def test_a_pause_within_an_epoch_adds_no_evaluation(make):
    def pause(trainer):
        trainer.request_checkpoint()
        trainer.request_stop("time is up", pause=True)

    paused = make([at_step(2, pause)]).fit()
    assert (paused.trainer.step, logged(paused.host, "eval_loss")) == (2, {})
    resumed = make([On()], "b").fit(paused.checkpoints()[2])
    assert logged(resumed.host, "eval_loss") == logged(make(name="c").fit().host, "eval_loss")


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
    close(
        callback.trainer.history["train/loss"], [(14 * first + 15 * second) / 29], tolerance=ROUNDED
    )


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


def test_the_best_model_that_the_host_loads_is_the_average_that_earned_the_score(make):
    last = On(after_run=lambda it: it.get_weights())
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_every": "epoch"}
    run = make([ModelEmaHook(0.5), last], metric_for_best_model="loss", **best).fit()
    equal(last.seen, [make(name="b").fit().weights()])
    close(run.evaluate(), run.host.state.best_metric)


def test_a_best_score_from_an_evaluation_that_a_hook_asked_for_has_a_checkpoint(make):
    score = On(after_val_epoch=lambda it: it.log({"val/score": -abs(it.step - 8)}))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_every": "epoch"}
    run = make([score, at_step(8, lambda it: it.request_eval())], **best).fit()
    assert list(run.checkpoints()) == [6, 8, 12]
    equal(run.weights(), make(name="b", max_steps=8).fit().weights())


@pytest.mark.parametrize("schedule", ["linear", "reduce_lr_on_plateau"])
def test_a_classifier_trains_resumes_and_trains_again(tmp_path, schedule):
    """Six batches in an epoch, so updates of four and two."""

    def train(name, hooks, resume=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes)
        # In version 4 the loss that is logged for this model weighs a short batch like the others.
        tokens = torch.randint(20, (24 if IS_VERSION_4 else 22, 6))
        data = [{"input_ids": it, "labels": int(it[0] > 9)} for it in tokens]
        arguments = transformers.TrainingArguments(
            str(tmp_path / name),
            per_device_train_batch_size=4,
            gradient_accumulation_steps=4,
            learning_rate=0.02,
            lr_scheduler_type=schedule,
            lr_scheduler_kwargs={"patience": 0} if "plateau" in schedule else {},
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            metric_for_best_model="acc",
            use_cpu=True,
        )
        host = transformers.Trainer(
            transformers.BertForSequenceClassification(config),
            arguments,
            train_dataset=data,
            eval_dataset=data[:7],
            compute_metrics=lambda it: {"acc": np.mean(it.predictions.argmax(1) == it.label_ids)},
        )
        host.accelerator.free_memory = list
        callback = hooks and HookCallback(hooks).attach(host)
        host.train(resume and str(tmp_path / resume))
        return host, callback

    def diary():
        return On(after_train_iter=lambda it: (it.step, it.lr, it.metrics.latest("train/loss")))

    first, second = diary(), diary()
    (alone, _), (host, callback) = train("a", None), train("b", [first])
    resumed, _ = train("b", [second], "b/checkpoint-2")
    for it in (host, resumed):
        assert all(map(torch.equal, it.model.parameters(), alone.model.parameters()))
    rates, losses = logged(alone, "learning_rate"), logged(alone, "loss")
    close(
        first.seen, [(step, rates[step], losses[step]) for step in range(1, 7)], tolerance=ROUNDED
    )
    equal(second.seen, first.seen[2:])
    close(callback.trainer.history["val/acc"], list(logged(alone, "eval_acc").values()))
    host.train()
    assert [it[0] for it in first.seen] == [1, 2, 3, 4, 5, 6] * 2


def test_the_hosts_own_early_stopping_ends_the_run(make):
    stopper, ended = transformers.EarlyStoppingCallback(1), On(after_run=lambda it: it.step)
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "callbacks": [stopper]}
    run = make([ended], epochs=9, eval_strategy="steps", eval_steps=4, **options).fit()
    assert ended.seen == [run.host.state.global_step] < [54]
    assert run.trainer.history.steps["val/loss"] == list(logged(run.host, "eval_loss"))


@pytest.mark.parametrize("step", [3, 6, 12])
def test_eval_on_start_changes_nothing_in_a_resume(make, step):
    options = {"eval_on_start": True, "dropout": 0.3}
    first = make([], save_every=3 if step == 3 else "epoch", **options).fit()
    resumed = make([], "b", **options).fit(first.checkpoints()[step])
    assert [it.trainer.history.steps["val/loss"] for it in (first, resumed)] == [[0, 6, 12]] * 2
    equal(resumed.weights(), make(None, "c", **options).fit().weights())


def test_eval_on_start_scores_the_average_in_a_resume(make):
    first = make([ModelEmaHook(0.9)], save_every="epoch").fit()
    resumed = make([ModelEmaHook(0.9)], "b", eval_on_start=True).fit(first.checkpoints()[6])
    scores = [it["eval_loss"] for it in resumed.host.state.log_history if "eval_loss" in it]
    assert scores[-2:] == first.trainer.history["val/loss"]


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


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.skipif(IS_VERSION_4, reason="It has no enable_jit_checkpoint.")
def test_a_checkpoint_on_sigterm_has_the_hooks_at_the_hosts_step(make, event):
    """The callback of `enable_jit_checkpoint` saves at whichever of these comes first."""

    def request(self, arguments, state, control, **_):
        if state.global_step == 4:
            [saver] = [
                it for it in run.host.callback_handler.callbacks if hasattr(it, "jit_manager")
            ]
            saver.jit_manager.is_checkpoint_requested = True

    run = make([On()], enable_jit_checkpoint=True, eval_strategy="no")
    run.host.callback_handler.callbacks.insert(
        0, type("Preempt", (transformers.TrainerCallback,), {event: request})()
    )
    assert not logged(run.fit().host, "eval_loss")  # there is no time for an evaluation
    for step, path in run.checkpoints().items():
        steps = On(after_train_iter=lambda it: it.step)
        resumed = make([steps], "b", eval_strategy="no").fit(path)
        assert steps.seen == list(range(step + 1, 13))
        equal(resumed.weights(), make(name="c").fit().weights())


@pytest.mark.parametrize("failing_step", [0, 2])
def test_a_search_for_the_batch_size_is_no_failure(make, failing_step):
    def run_out(_, inputs):
        if len(inputs[0]) > 3 and run.net.training and run.host.state.global_step == failing_step:
            raise RuntimeError("CUDA out of memory.")

    stages = On(
        before_run=lambda _: "run", on_error=lambda *_: "error", after_run=lambda it: it.step
    )
    run = make([stages], auto_find_batch_size=True)
    run.net.layers.register_forward_pre_hook(run_out)
    assert run.fit().host.state.global_step == run.trainer.total_iters == 16
    assert stages.seen == (["run", 2, "run", 16] if failing_step else ["run", 16])


def test_a_search_that_finds_no_batch_size_fails_once(make):
    def run_out(*_):
        raise RuntimeError("CUDA out of memory.")

    run = make([stages := On(on_error=lambda _, error: str(error))], auto_find_batch_size=True)
    run.net.layers.register_forward_pre_hook(run_out)
    with pytest.raises(RuntimeError, match="No executable batch size") as raised:
        run.fit()
    assert stages.seen == [str(raised.value)]


def test_the_best_checkpoint_outlasts_a_hooks_keep(make):
    score = On(after_val_epoch=lambda it: it.log({"val/score": -it.step}))
    hooks = [score, EvalHook(2), CheckpointHook(2, keep=1)]
    best = {"metric_for_best_model": "score", "save_every": "epoch"}
    assert list(make(hooks, epochs=1, **best).fit().checkpoints()) == [2, 4, 6]
    assert list(make(hooks, "b", **best).fit().checkpoints()) == [2, 6, 10, 12]


def test_a_private_name_that_is_gone_is_named_at_once(make, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_rng_state")
    with pytest.raises(UnsupportedError, match=r"needs _load_rng_state, .* transformers \d"):
        make([])
