"""What holds in Lightning and in transformers' Trainer alike."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from hookcore import CheckpointError, Hook, HookcoreWarning, NonFiniteError, UnsupportedError
from hookcore._cli import main
from hookcore.backends.torch import Trainer
from hookcore.conformance import check_hook
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import Crash, On, Saves, at_step, contents_of, crash
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    EarlyStopHook,
    FingerprintHook,
    LrHook,
    MetricHook,
    ModelEmaHook,
    ReduceLrOnPlateauHook,
    RollbackHook,
    SafetensorsHook,
    SwaHook,
    ValLossHook,
)


def loss_of(net, samples):
    with torch.no_grad():
        return net.eval()(**next(iter(DataLoader(samples, 100))))["loss"].item()


def watchers(jobs):
    return [
        On(before_update=lambda it: it.log({"norm": it.grad_norm()})),
        ModelEmaHook(0.5),
        ValLossHook(list(DataLoader(jobs.VAL, 3)), every=2),
        at_step(2, lambda it: it.request_eval()),
        at_step(2, lambda it: it.request_checkpoint()),
    ]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_weights_are_those_of_the_host_alone(job, jobs, accumulate):
    options = {"dropout": 0.3, "shuffle": True, "clip": 0.1, "schedule": "step"}
    alone = job(accumulate=accumulate, **options).fit().weights()
    unwrapped = {"wrap": False} if job.name == "lightning" else {}
    for hooks in ([], watchers(jobs)):
        equal(job(hooks, accumulate=accumulate, **options, **unwrapped).fit().weights(), alone)


def test_a_hook_sees_what_it_sees_in_our_trainer(job, jobs):
    def diary():
        def note(stage, it):
            seen = [it.epoch, it.iter, it.inner_iter, it.step, it.updates, it.total_iters, it.lr]
            if stage == "before_update":
                seen += [it.grad_norm(), len(it.batches)]
            if stage in ("after_train_iter", "after_val_epoch"):
                seen += [it.metrics.latest(f"{it.mode}/loss"), it.data_exhausted()]
            return stage, seen

        stages = [
            f"{when}_{mode}_{unit}"
            for when in ("before", "after")
            for mode in ("train", "val")
            for unit in ("epoch", "iter")
        ]
        stages += ["before_run", "before_update", "after_run", "teardown"]
        return On(**{stage: lambda it, stage=stage: note(stage, it) for stage in stages})

    ours, theirs, net = diary(), diary(), jobs.Net()
    hooks = [ours, BackwardHook(accumulate=2, clip_norm=0.1)]
    Trainer(net, jobs.optimizer_for(net), lambda model, it: model(**it), hooks=hooks).fit(
        DataLoader(jobs.TRAIN, 4), DataLoader(jobs.VAL, 4), max_epochs=2
    )
    job([theirs], accumulate=2, clip=0.1).fit()
    assert [it[0] for it in theirs.seen] == [it[0] for it in ours.seen]
    for (stage, found), (_, wanted) in zip(theirs.seen, ours.seen, strict=True):
        close(found, wanted, stage, tolerance=1e-5)
    assert min(it[7] for stage, it in theirs.seen if stage == "before_update") > 0.1  # unclipped


@pytest.mark.parametrize("schedule", ["lambda", "step"])
def test_a_factor_multiplies_the_hosts_schedule(job, schedule):
    name, used = "layers.3.bias", []

    class Rates(Hook):
        def before_update(self, trainer):
            self.before, self.gradient = trainer.get_weights()[name], trainer.gradients()[name]

        def after_train_iter(self, trainer):
            moved = self.before - trainer.get_weights()[name]
            used.append([moved @ self.gradient / (self.gradient @ self.gradient), trainer.lr])

    hooks = [Rates(), LrHook(factor=lambda t: 3.0 if t % 2 else 2.0)]
    run = job(hooks, kind="sgd", schedule=schedule, epochs=1).fit()
    wanted = [0.1 * 0.5**t * (3 if t % 2 else 2) for t in range(6)]
    np.testing.assert_allclose(used, np.transpose([wanted, wanted]), rtol=1e-3)
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**6)


class Keeper(Saves, Hook):
    saved = ("array", "tensor", "steps")

    def before_run(self, trainer):
        self.array, self.tensor, self.steps = np.zeros(2), torch.zeros(2).bfloat16(), ()

    def after_train_iter(self, trainer):
        loss = trainer.outputs["loss"]
        self.array, self.tensor = self.array + loss.item(), self.tensor + loss
        self.steps += ((trainer.epoch, trainer.inner_iter, trainer.step, trainer.lr),)


@pytest.mark.parametrize(
    ("saver", "limit"), [(1, {}), ("epoch", {}), ("hook", {}), (1, {"max_steps": 8})]
)
def test_a_resume_from_each_checkpoint_equals_the_unbroken_run(job, saver, limit):
    def run(resume=None):
        keeper, ema = Keeper(), ModelEmaHook(0.7)
        plateau = ReduceLrOnPlateauHook("val/loss", "max", factor=0.5, patience=1)
        hooks = [keeper, ema, plateau, at_step(2, lambda it: it.request_eval())]
        hooks += [CheckpointHook(1, keep=None)] * (saver == "hook")
        every = None if saver == "hook" or resume else saver
        options = {"dropout": 0.3, "shuffle": True, "accumulate": 2, "schedule": "step"}
        done = job(hooks, epochs=3, save_every=every, **options, **limit).fit(resume)
        history = done.trainer.history
        state = done.trainer.to_numpy([keeper.state_dict(), ema.weights()])
        return done, [done.weights(), dict(history), history.steps, state]

    unbroken, wanted = run()
    last = limit.get("max_steps", 9)
    assert list(unbroken.checkpoints()) == (
        [3, 6, 9] if saver == "epoch" else [*range(1, last + 1)]
    )
    assert wanted[2]["val/loss"] == [2, 3, 6, last]
    for step, path in unbroken.checkpoints().items():
        equal(run(path)[1], wanted, f"the run resumed from step {step}")


def test_hooks_that_are_added_at_a_resume_get_the_hosts_counters(job):
    first = job(save_every=4).fit()
    places = On(after_train_iter=lambda it: (it.epoch, it.inner_iter, it.step))
    unwrapped = {"wrap": False} if job.name == "lightning" else {}
    with pytest.warns(HookcoreWarning, match="HistoryHook was added"):
        job([places], **unwrapped).fit(first.checkpoints()[8])
    assert places.seen == [(1, at, 7 + at) for at in range(2, 6)]


def test_requests_act_at_their_step(job, jobs):
    evaluated = On(after_val_epoch=lambda it: it.step)
    saved = On(after_checkpoint=lambda it, path: (it.step, path))
    asking = [
        at_step(2, lambda it: it.request_eval()),
        at_step(3, lambda it: it.request_checkpoint()),
        at_step(8, lambda it: it.request_stop("enough")),
    ]
    run = job([evaluated, saved, *asking], epochs=5).fit()
    assert (evaluated.seen, run.trainer.stop_reason) == ([2, 6, 8], "enough")
    assert saved.seen == list(run.checkpoints().items()) == [(3, saved.seen[0][1])]
    equal(run.weights(), job(max_steps=8).fit().weights())
    close(run.trainer.history["val/loss"][-1], loss_of(run.net, jobs.VAL))


def test_a_stopped_run_stays_stopped_and_has_its_best_weights(job, jobs):
    def hooks():
        return [EarlyStopHook("val/loss", "max", patience=1, restore_best=True), CheckpointHook()]

    run = job(hooks(), epochs=9).fit()
    losses = run.trainer.history["val/loss"]
    assert run.trainer.step == 6 * len(losses) < 54
    close(loss_of(run.net, jobs.VAL), max(losses))
    again = job(hooks(), epochs=9).fit(run.checkpoints()[run.trainer.step])
    equal([again.trainer.step, again.weights()], [run.trainer.step, run.weights()])


def test_the_host_evaluates_the_average_and_a_whole_set_metric(job, jobs):
    states = On(
        before_run=lambda it: it.get_weights(), after_train_iter=lambda it: it.get_weights()
    )
    worst = MetricHook(lambda a, b: np.abs(a - b).max(), ("logits", "labels"), name="worst")
    run = job([states, ModelEmaHook(0.5), worst], epochs=1).fit()
    average = states.seen[0]
    for weights in states.seen[1:]:
        average = {name: (average[name] + it) / 2 for name, it in weights.items()}
    net = jobs.Net()
    net.load_state_dict({name: torch.tensor(it) for name, it in average.items()})
    errors = [(net.layers(it["x"]) - it["labels"]).abs().max().item() for it in jobs.VAL]
    close(run.trainer.history["val/worst"], [max(errors)])
    close([*run.trainer.history["val/loss"], run.evaluate()], [loss_of(net, jobs.VAL)] * 2)
    equal(run.weights(), states.seen[-1])


def test_several_sets_and_a_hooks_own_data(job, jobs):
    sets = {"near": jobs.VAL, "far": jobs.samples(5, 7)}
    own = ValLossHook(list(DataLoader(jobs.TRAIN, 5)), every="1 epoch", label="fixed")
    run = job([own], val=sets, epochs=1).fit()
    for name, samples in {**sets, "fixed": jobs.TRAIN}.items():
        close(run.trainer.history[f"{name}/loss"], [loss_of(run.net, samples)], name)


def test_a_hook_can_replace_a_batch_and_skip_an_update(job):
    def perfect(trainer):
        if trainer.step == 0 or trainer.mode == "val":
            labels = trainer.model.layers(trainer.batch["x"]).detach()
            trainer.batch = {**trainer.batch, "labels": labels}

    seen = On(after_train_iter=lambda it: (it.outputs["loss"].item(), it.get_weights(), it.updates))
    skip = at_step(2, lambda it: it.skip_update(), "before_update")
    run = job([On(before_iter=perfect), skip, seen], epochs=1, clip=1.0).fit()
    losses, weights, updates = zip(*seen.seen, strict=True)
    assert (losses[0], run.trainer.history["val/loss"], updates) == (0, [0], (1, 2, 2, 3, 4, 5))
    equal(weights[2], weights[1])


@pytest.mark.parametrize("in_training", [True, False])
def test_after_an_error_in_the_host_hooks_clean_up(job, in_training):
    stages = On(on_error=lambda _, error: type(error), teardown=lambda _: "teardown")
    trained = On(after_train_iter=lambda it: it.get_weights())
    run = job([stages, trained, ModelEmaHook(0.5), On(after_run=crash)])

    def fail(layers, inputs):
        if len(trained.seen) > 2 and layers.training == in_training:
            raise Crash

    run.net.layers.register_forward_pre_hook(fail)
    with pytest.raises(Crash):
        run.fit()
    assert stages.seen == [Crash, "teardown"]
    equal(run.weights(), trained.seen[-1])  # not the average that was being evaluated
    assert torch.is_grad_enabled()


def test_hooks_that_cannot_work_are_refused_before_the_first_update(job, jobs):
    for hook, reason in [
        (BackwardHook(clip_norm=1.0), "makes the update itself"),
        (RollbackHook(), "roll back"),
        (CheckpointHook(save_frozen=False), "keeps the checkpoints"),
        (CheckpointHook(monitor="val/loss", mode="min"), "keeps the checkpoints"),
        (LrHook(scheduler=object()), "steps a scheduler itself"),
        (LrHook(base_lr=1.0), "owns the base learning rate"),
    ]:
        run = job([hook])
        before = run.weights()
        with pytest.raises(UnsupportedError, match=reason):
            run.fit()
        equal(run.weights(), before)


def test_state_that_cannot_be_stored_is_named(job):
    class Odd(Saves, Hook):
        saved, thing = ("thing",), object()

    with pytest.raises(CheckpointError, match=r"hook Odd.*'thing'"):
        job([Odd()], save_every=1).fit()


def test_the_report_draws_the_run(job, tmp_path):
    job([], work_dir=tmp_path / "run", save_every="epoch").fit()
    events = map(json.loads, (tmp_path / "run/events.jsonl").read_text().splitlines())
    assert [(it["event"], it["step"]) for it in events] == [("checkpoint", 6), ("checkpoint", 12)]
    assert not main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "report.html")])
    assert "val/loss" in (tmp_path / "report.html").read_text()


def test_check_hook_finds_state_that_is_not_saved(job):
    class Forgetful(Hook):
        count = 0

        def after_train_iter(self, trainer):
            self.count += 1

    with pytest.raises(AssertionError, match=r"Not restored: self\.count"):
        check_hook(Forgetful, backend=job.name)


def test_a_stop_from_outside_saves_without_a_checkpoint_hook(job, tmp_path):
    with ThreadPoolExecutor(1) as outside:
        command = ["stop", str(tmp_path / "run"), "--timeout", "60"]
        asks = at_step(1, lambda _: outside.submit(main, command))
        slowly = On(after_train_iter=lambda _: time.sleep(0.02))
        run = job([asks, slowly], epochs=500, work_dir=tmp_path / "run").fit()
    assert (asks.seen[0].result(), list(run.checkpoints())) == (0, [run.trainer.step])
    steps = On(after_train_iter=lambda it: it.step)
    with pytest.warns(HookcoreWarning, match="differ"):  # in the hooks
        job([steps], max_steps=run.trainer.step + 2).fit(run.checkpoints()[run.trainer.step])
    assert steps.seen == [run.trainer.step + 1, run.trainer.step + 2]


def test_diff_finds_where_two_hosted_runs_part(job, tmp_path, capsys):
    for name, factor in (("a", 1.0), ("b", 0.5)):
        hooks = [FingerprintHook(), LrHook(factor=lambda t, by=factor: by if t >= 3 else 1.0)]
        job(hooks, epochs=1, work_dir=tmp_path / name).fit()
    capsys.readouterr()
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert capsys.readouterr().out.startswith("step 4: lr\n")


@pytest.mark.parametrize(("later", "said"), [(0.5, "step 4: lr"), (1.0, "The runs agree")])
def test_diff_sees_the_rate_that_a_second_group_was_updated_with(
    job, tmp_path, capsys, later, said
):
    def schedule(by):
        rules = [lambda t: 1.0, lambda t: by if t >= 3 else 1.0]
        return lambda it: torch.optim.lr_scheduler.LambdaLR(it, rules)

    job([FingerprintHook()], kind="sgd", work_dir=tmp_path / "a").fit()
    job([FingerprintHook()], kind="groups", schedule=schedule(later), work_dir=tmp_path / "b").fit()
    capsys.readouterr()
    main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert capsys.readouterr().out.startswith(said)


def test_a_loss_that_is_not_finite_ends_the_run_unless_a_hook_skips_its_update(job):
    def spoil(trainer):
        trainer.batch = {**trainer.batch, "labels": trainer.batch["labels"] * np.nan}

    spoiler = at_step(2, spoil, "before_train_iter")
    with pytest.raises(NonFiniteError, match=r"(?s)at step 3.*skip_update"):
        job([spoiler]).fit()
    guard = On(before_update=lambda it: np.isfinite(it.grad_norm()) or it.skip_update())
    run = job([spoiler, guard], epochs=1).fit()
    assert run.trainer.updates == 5 and np.isfinite(run.trainer.history["val/loss"]).all()


def test_the_torch_backend_imports_neither_host():
    code = "import sys, hookcore.backends.torch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "pytorch_lightning", "transformers", "accelerate"} & set(modules)


def test_a_hooks_draws_in_an_evaluation_go_on_and_leave_the_hosts_alone(job):
    options = {"dropout": 0.3, "shuffle": True}
    draws = On(
        after_val_iter=lambda _: torch.rand(1).item(),
        after_val_epoch=lambda _: torch.rand(1).item(),
    )
    equal(job([draws], **options).fit().weights(), job(**options).fit().weights())
    assert len(set(draws.seen)) == 6


def test_only_the_checkpoints_that_a_hook_has_asked_for_are_pruned(job):
    run = job([CheckpointHook(1)], save_every=5, epochs=1).fit()
    assert list(run.checkpoints()) == ([4, 5, 6] if job.name == "lightning" else [2, 3, 4, 5, 6])


def test_pruning_goes_on_after_a_resume_and_spares_another_folder(job):
    first = job([CheckpointHook(2, keep=2)], epochs=1).fit()
    job([CheckpointHook(2, keep=2)]).fit(first.checkpoints()[6])
    assert list(first.checkpoints()) == [4, 6]
    same_folder = type(first)(first.folder, [CheckpointHook(2, keep=2)])
    assert list(same_folder.fit(first.checkpoints()[6]).checkpoints()) == [10, 12]


def test_a_second_run_in_the_same_folders_overwrites_nothing(job, tmp_path):
    def hooks():
        return [CheckpointHook(6), SafetensorsHook(6), SwaHook(1, 1)]

    first = job(hooks(), epochs=1, work_dir=tmp_path / "run").fit()
    before = {k: it for k, it in contents_of(tmp_path).items() if "json" not in k and "." in k}
    type(first)(first.folder, hooks(), epochs=1, kind="sgd", work_dir=tmp_path / "run").fit()
    now = set(contents_of(tmp_path).values())
    assert len(before) > 2 and [name for name, it in before.items() if it not in now] == []
