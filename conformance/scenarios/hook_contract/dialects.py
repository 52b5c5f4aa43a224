"""Hooks that were written for cpu, modelscope and scepter."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookcore.compat import cpu, modelscope, scepter
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook


def _recorder(
    base: Any, stages: str, read: Callable[..., Any], seen: list[Any], **more: Any
) -> Any:
    """A hook of `base` that appends `(stage, *read(view))` to `seen` at each of `stages`."""

    def recording(stage: str) -> Callable[..., None]:
        return lambda self, *view: seen.append((stage, *read(*view or [self.trainer])))

    return type("Recorder", (base,), {**{it: recording(it) for it in stages.split()}, **more})()


@scenario
def cpu_stages_and_counters(kit: Kit, folder: Path) -> None:
    seen: list[Any] = []
    stages = "before_train before_epoch after_iter after_epoch after_train"
    hook = _recorder(cpu.HookBase, stages, lambda it: (it.cur_epoch, it.cur_iter), seen)
    dot_trainer(kit, hook).fit(ones(2), ones(1), max_epochs=2)
    wanted = [
        [("before_epoch", e, i), ("after_iter", e, i), ("after_iter", e, i + 1)]
        for e, i in ((0, 0), (1, 2))
    ]
    first, second = [*wanted[0], ("after_epoch", 0, 1)], [*wanted[1], ("after_epoch", 1, 3)]
    equal(seen, [("before_train", 0, 0), *first, *second, ("after_train", 1, 3)], "stages")
    seen.clear()
    dot_trainer(kit, hook).fit(ones(1), max_iters=2)
    equal([it[0] for it in seen], ["before_train", "after_iter", "after_iter", "after_train"])


@scenario
def cpu_metric_storage(kit: Kit, folder: Path) -> None:
    class Doubling(cpu.HookBase):
        def after_iter(self) -> None:
            loss = self.metric_storage["total_loss"].latest
            self.log(self.trainer.cur_iter, twice=2 * loss, smooth=False)

    hook: Any = Doubling()
    trainer = dot_trainer(kit, hook, w=[1.0])
    trainer.fit(ones(3), max_epochs=1)
    storage = hook.metric_storage
    close(tuple(storage["total_loss"]), (0.8, 0.9, 0.9, 2.7), "latest, means and sum")
    close(storage["twice"].global_sum, 5.4, "the logged sum")
    close(storage.values_maybe_smooth["twice"], (2, 1.6), "the unsmoothed value")
    close(storage.values_maybe_smooth["total_loss"], (2, 0.9), "the smoothed value")
    close(storage["lr"].latest, 0.1, "lr")
    close(trainer.metrics.latest("twice"), 1.6, "what native hooks see")


@scenario
def priorities_of_all_dialects_and_ours(kit: Kit, folder: Path) -> None:
    seen: list[Any] = []

    def named(base: Any, name: str, **priority: Any) -> Any:
        return _recorder(base, "after_iter", lambda it: (name,), seen, **priority)

    hooks = [
        named(scepter.Hook, "scepter 1000", priority=1000),
        named(cpu.HookBase, "cpu 7, first", priority=7),
        named(cpu.HookBase, "cpu 7, second", priority=7),
        named(modelscope.Hook, "modelscope HIGH, first", PRIORITY="high"),
        named(modelscope.Hook, "modelscope HIGH, second", PRIORITY=modelscope.Priority.HIGH),
        On(60, after_train_iter=lambda it: seen.append(("", "native 60"))),
        named(cpu.HookBase, "cpu 1", priority=1),
        named(scepter.Hook, "scepter 0", priority=0),
    ]
    dot_trainer(kit, *hooks).fit(ones(1), max_epochs=1)
    wanted = ["scepter 0", "cpu 1", "modelscope HIGH, second", "modelscope HIGH, first"]
    wanted += ["native 60", "cpu 7, first", "cpu 7, second", "scepter 1000"]
    equal([name for _, name in seen], wanted, "the order")


@scenario
def state_is_resumed_in_the_middle_of_an_epoch(kit: Kit, folder: Path) -> None:
    def counting(base: Any, amount: int) -> Any:
        class Counting(base):  # type: ignore[misc]
            def before_epoch(self, *view: Any) -> None:
                self.amount, self.total = amount, 0

            def after_iter(self, *view: Any) -> None:
                self.total += self.amount

            def state_dict(self) -> dict[str, int]:
                return {"total": self.total}

            def load_state_dict(self, state: dict[str, int]) -> None:
                self.total = state["total"]

        return Counting()

    def run(*more: Any) -> list[int]:
        bases = (cpu.HookBase, modelscope.Hook, modelscope.Hook, scepter.Hook)
        hooks = [counting(base, amount) for amount, base in enumerate(bases, 1)]
        trainer = dot_trainer(kit, *hooks, CheckpointHook(2), *more, work_dir=folder)
        trainer.fit(ones(3), max_epochs=1)
        equal(trainer.resume_step, 2, "the resumed step")
        return [hook.total for hook in hooks]

    with raises(Crash):
        run(crash_after(2))
    equal(run(), [3, 6, 9, 12], "totals")


@scenario
def modelscope_stages_and_counters(kit: Kit, folder: Path) -> None:
    seen: list[Any] = []
    stages = "after_init before_run before_epoch after_iter after_epoch before_val after_val_iter"
    stages += " after_val after_run"
    hook = _recorder(modelscope.Hook, stages, lambda it: (it.mode, it.epoch, it.iter), seen)
    dot_trainer(kit, hook).fit(ones(2), ones(1), max_epochs=1)
    wanted = [(it, "train", 0, 0) for it in stages.split()[:4]]
    wanted += [("after_iter", "train", 0, 1), ("after_epoch", "train", 0, 2)]
    wanted += [(it, "eval", 0, 2) for it in ("before_val", "after_val_iter", "after_val")]
    equal(seen, [*wanted, ("after_run", "train", 1, 2)], "stages")


@scenario
def scepter_stages_and_counters(kit: Kit, folder: Path) -> None:
    stages = "before_solve before_epoch before_all_iter after_iter after_all_iter after_epoch"
    stages += " after_solve"
    training: list[Any] = []
    evaluation: list[Any] = []
    hooks = [
        _recorder(scepter.Hook, stages, lambda it: (it.epoch, it.iter, it.total_iter), training),
        _recorder(scepter.Hook, "after_iter", lambda it: (it.mode, it.total_iter), evaluation),
    ]
    dot_trainer(kit, hooks[0], hooks[1].in_mode("eval")).fit(ones(1), ones(2), max_epochs=2)
    wanted = [("before_solve", 0, 0, 0)]
    for done in (0, 1):
        wanted += [(it, done, 0, done) for it in ("before_epoch", "before_all_iter")]
        wanted += [("after_iter", done + 1, 0, done)]
        wanted += [(it, done + 1, 1, done + 1) for it in ("after_all_iter", "after_epoch")]
    equal(training, [*wanted, ("after_solve", 2, 1, 2)], "the training hook's stages")
    equal(evaluation, [("after_iter", "eval", at) for at in range(4)], "the other's")
    training.clear()
    dot_trainer(kit, hooks[0]).fit(ones(1), max_iters=2)
    names = ["before_solve", "before_all_iter", "after_iter", "after_iter", "after_all_iter"]
    equal([it[0] for it in training], [*names, "after_solve"], "stages in step mode")
