"""The order of stages and hooks, the counters, and what happens on an error."""

from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, Hook, Priority
from hookcore.conformance._expect import equal, expect, raises
from hookcore.conformance._fixtures import Crash, On, Stream, at_step, crash, dot_trainer, ones
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, EvalHook

_RUN = ("before_run", "after_resume", "after_run", "on_error", "teardown")
_PASSES = [
    f"{when}_{mode}_{unit}"
    for when in ("before", "after")
    for mode in ("train", "val", "predict")
    for unit in ("epoch", "iter")
]


def _recorder(*more: str) -> On:
    return On(None, **{it: lambda *_, stage=it: stage for it in (*_RUN, *_PASSES, *more)})


def _pass(mode: str, iterations: int) -> list[str]:
    inner = [f"before_{mode}_iter", f"after_{mode}_iter"] * iterations
    return [f"before_{mode}_epoch", *inner, f"after_{mode}_epoch"]


@scenario
def order_in_fit(kit: Kit, folder: Path) -> None:
    stages = _recorder()
    dot_trainer(kit, stages).fit(ones(3), ones(2), max_epochs=2)
    epoch = _pass("train", 3) + _pass("val", 2)
    equal(stages.seen, ["before_run", *epoch, *epoch, "after_run", "teardown"], "stages")


@scenario
def order_in_evaluate_and_predict(kit: Kit, folder: Path) -> None:
    stages, tasks = _recorder(), On(before_run=lambda trainer: trainer.task)
    trainer = dot_trainer(kit, stages, tasks, w=[2.0])
    equal(trainer.evaluate(ones(2), name="test"), {"test/loss": 2.0}, "the evaluation")
    equal([it.tolist() for it in trainer.predict(ones(3))], [[2.0]] * 3, "predictions")
    wanted = [
        ["before_run", *_pass(mode, count), "after_run", "teardown"]
        for mode, count in (("val", 2), ("predict", 3))
    ]
    equal(stages.seen, wanted[0] + wanted[1], "stages")
    equal(tasks.seen, ["evaluate", "predict"], "tasks")


@scenario
def before_update_comes_once_for_each_window(kit: Kit, folder: Path) -> None:
    stages = _recorder("before_update")
    dot_trainer(kit, stages, BackwardHook(accumulate=2)).fit(ones(3), max_epochs=1)
    equal(stages.seen[2:-3], ["before_train_iter", "before_update", "after_train_iter"] * 2)


@scenario
def generic_stages_run_in_every_mode(kit: Kit, folder: Path) -> None:
    generic = On(after_iter=lambda it: it.mode, before_epoch=lambda it: f"{it.mode} epoch")
    specific = On(after_iter=lambda it: it.mode, after_train_iter=lambda it: "own")
    dot_trainer(kit, generic, specific).fit(ones(2), ones(1), max_epochs=1)
    equal(generic.seen, ["train epoch", "train", "train", "val epoch", "val"])
    equal(specific.seen, ["own", "own", "val"])


@scenario
def counters(kit: Kit, folder: Path) -> None:
    def read(trainer: BaseTrainer) -> tuple[int, ...]:
        return trainer.epoch, trainer.iter, trainer.inner_iter, trainer.step, trainer.updates

    before, after = On(before_train_iter=read), On(after_train_iter=read)
    edges = On(before_train_epoch=read, after_train_epoch=read)
    in_val, limits = On(after_val_iter=read), On(after_epoch=lambda it: it.iters_per_epoch)
    dot_trainer(kit, before, after, edges, in_val, limits).fit(ones(2), ones(3), max_epochs=2)
    places = [(0, 0, 0), (0, 1, 1), (1, 2, 0), (1, 3, 1)]
    equal(before.seen, [(*it, it[1], it[1]) for it in places], "before an iteration")
    equal(after.seen, [(*it, it[1] + 1, it[1] + 1) for it in places], "after an iteration")
    equal(edges.seen, [before.seen[0], after.seen[1], before.seen[2], after.seen[3]], "at epochs")
    equal(in_val.seen[:3], [(0, 1, inner, 2, 2) for inner in range(3)], "in evaluation")
    equal(limits.seen, [2] * 4, "iters_per_epoch")


@scenario
def priorities(kit: Kit, folder: Path) -> None:
    order: list[str] = []
    priorities: dict[str, Any] = {"d": "low", "b": 50, "a": Priority.HIGH, "c": None, "e": 70.5}
    hooks = [
        On(priority, after_train_iter=lambda _, label=label: order.append(label))
        for label, priority in priorities.items()
    ]
    for label, hook in zip(priorities, hooks, strict=True):
        hook.name = f"hook-{label}"
    trainer = dot_trainer(kit, *hooks)
    trainer.fit(ones(1), max_epochs=1)
    equal(order, list("abcde"))
    described = trainer.describe().partition("after_train_iter:")[2]
    places = [described.index(name) for name in (*(f"hook-{it}" for it in order), "LogHook")]
    equal(places, sorted(places), "the order in describe()")


def _steps_at_which(kit: Kit, data: Any, **limits: Any) -> dict[str, list[int]]:
    fired: dict[str, list[int]] = {}

    class Triggers(Hook):
        def after_train_iter(self, trainer: BaseTrainer) -> None:
            for name, is_true in {
                "2 epochs": self.every_n_epochs(trainer, 2),
                "4 iters": self.every_n_iters(trainer, 4),
                "2 inner": self.every_n_inner_iters(trainer, 2),
                "never": self.every_n_iters(trainer, 0) or self.every_n_epochs(trainer, -1),
                "epoch's end": self.end_of_epoch(trainer) and self.is_last_inner_iter(trainer),
                "last epoch": self.is_last_epoch(trainer),
                "last": self.is_last_iter(trainer),
            }.items():
                fired.setdefault(name, []).extend([trainer.step] * is_true)

    dot_trainer(kit, Triggers()).fit(data, **limits)
    return fired


_IN_THREE_EPOCHS = {
    "2 epochs": [4, 5, 6],
    "4 iters": [4, 8],
    "2 inner": [2, 5, 8],
    "never": [],
    "epoch's end": [3, 6, 9],
    "last epoch": [7, 8, 9],
    "last": [9],
}


@scenario
def triggers(kit: Kit, folder: Path) -> None:
    equal(_steps_at_which(kit, ones(3), max_epochs=3), _IN_THREE_EPOCHS)
    fired = _steps_at_which(kit, ones(3), max_iters=5)
    equal([fired["last epoch"], fired["last"], fired["epoch's end"]], [[4, 5], [5], [3]])


@scenario
def triggers_on_a_stream(kit: Kit, folder: Path) -> None:
    equal(_steps_at_which(kit, Stream(ones(3)), max_epochs=3), _IN_THREE_EPOCHS)


@scenario
def requests_wait_for_the_boundary(kit: Kit, folder: Path) -> None:
    def ask(trainer: BaseTrainer) -> None:
        trainer.request_stop("enough")
        trainer.request_checkpoint()
        trainer.request_eval()

    stages = _recorder("after_checkpoint")
    trainer = dot_trainer(kit, at_step(1, ask, "before_train_iter"), stages, work_dir=folder)
    trainer.fit(ones(5), ones(1), max_epochs=2)
    wanted = [*_pass("train", 2)[:-1], *_pass("val", 1), "after_checkpoint", "after_run"]
    equal(stages.seen[1:-1], wanted, "stages; a stop in mid-epoch is not an epoch's end")
    equal([trainer.stop_reason, trainer.checkpoint_steps()], ["enough", [2]])


@scenario
def a_run_ends_with_one_evaluation_and_checkpoint(kit: Kit, folder: Path) -> None:
    for limit, evaluations, epoch_ends in ((3, [2, 3], []), (4, [2, 4], [4])):
        evaluated, ended = On(after_val_epoch=_step), On(after_train_epoch=_step)
        saved = On(after_checkpoint=lambda _, path: int(path.stem.rpartition("-")[2]))
        trainer = dot_trainer(
            kit, EvalHook(2), evaluated, ended, saved, work_dir=folder / str(limit)
        )
        trainer.fit(ones(4), ones(1), max_iters=limit)
        equal([evaluated.seen, ended.seen], [evaluations, epoch_ends])
        equal(saved.seen, [limit], "checkpoints")


def _step(trainer: BaseTrainer) -> int:
    return trainer.step


@scenario
def limits_are_totals(kit: Kit, folder: Path) -> None:
    steps = On(after_train_iter=lambda it: (it.epoch, it.inner_iter))
    trainer = dot_trainer(kit, steps)
    trainer.fit(ones(3), max_iters=2)
    trainer.fit(ones(3), max_iters=2)
    trainer.evaluate(ones(1))
    history = trainer.fit(ones(3), max_epochs=2)
    equal(steps.seen, [(epoch, inner) for epoch in range(2) for inner in range(3)])
    equal(history.steps, {"train/loss": [3, 6]}, "the steps of the history")


@scenario
def errors_keep_their_type_and_teardown_runs(kit: Kit, folder: Path) -> None:
    for stage, step in (("before_run", 0), ("after_train_iter", 2), ("after_val_iter", 3)):
        failing, stages = at_step(step, crash, stage), _recorder()
        failing.name = "Culprit"
        trainer = dot_trainer(kit, failing, On(teardown=crash, on_error=lambda *_: 1 / 0), stages)
        with raises(Crash, f"hook Culprit, stage {stage}, at step {step}", "ZeroDivisionError"):
            trainer.fit(ones(3), ones(1), max_epochs=2)
        equal(stages.seen[-2:], ["on_error", "teardown"], f"the stages after {stage}")
        expect("after_run" not in stages.seen, "after_run ran in spite of the error")
        equal([trainer.task, trainer.mode], [None, "train"])
