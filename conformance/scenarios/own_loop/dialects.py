"""Hooks that were written for cpu, modelscope and scepter."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, HookcoreWarning, PerRank
from hookcore.compat import cpu, forward_only, modelscope, scepter
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    dot_trainer,
    mean_output,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about, scenario
from hookcore.hooks import CheckpointHook, LrHook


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


@about("checkpoints")
def modelscope_hook_stops_on_this_epochs_evaluation(kit: Kit, folder: Path) -> None:
    class Stopping(modelscope.Hook):
        PRIORITY = modelscope.Priority.VERY_LOW

        def after_train_epoch(self, trainer: Any) -> None:
            trainer.log_buffer.average()
            trainer.log_buffer.update({"epoch_mean": trainer.log_buffer.output["loss"]})
            trainer._stop_training = trainer.metric_values["loss"] < -0.3  # noqa: SLF001

    hook: Any = Stopping()
    trainer = dot_trainer(kit, hook)
    history = trainer.fit(ones(2), ones(1), max_epochs=9)
    close(history["val/loss"], [-0.2, -0.4], "one evaluation for each epoch")
    close(trainer.metrics.latest("epoch_mean"), -0.25, "the second epoch's mean loss")
    expect("Stopping" in str(trainer.stop_reason), "The reason does not name the hook.")


@about("update")
def modelscope_configuration(kit: Kit, folder: Path) -> None:
    warmup = {"type": "ConstantWarmup", "warmup_iters": 1, "warmup_ratio": 0.5}
    best = {"metric_key": "loss", "rule": "max", "restore_best": True}
    train = {
        "hooks": [{"type": "IterTimerHook"}],
        "optimizer": {"options": {"cumulative_iters": 2, "grad_clip": {"max_norm": 3}}},
        "lr_scheduler": {"options": {"by_epoch": False, "warmup": warmup}},
        "checkpoint": {"period": {"save_strategy": "by_step", "interval": 2}, "best": best},
    }
    evaluation = {"period": {"by_epoch": False, "interval": 1}}
    path = folder / "configuration.json"
    path.write_text(json.dumps({"train": train, "evaluation": evaluation}))
    trainer = dot_trainer(kit, *modelscope.load_hooks(path), work_dir=folder / "run")
    history = trainer.fit(rows(1, 3, 4, 6, 1, 1, 1, 1), ones(1), max_epochs=1)
    close(history["val/loss"], [-0.1, -0.4, -0.5, -0.6], "w after each update")
    equal(trainer.checkpoint_steps(), [1, 2, 4], "the best and the periodic checkpoints")
    close(w_of(trainer), -0.1, "the restored w")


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


_SOLVER = """
SOLVER:
  MAX_STEPS: 2
  TRAIN_HOOKS:
    - {NAME: BackwardHook, PRIORITY: 10000, ACCUMULATE_STEP: 2, GRADIENT_CLIP: 3}
    - {NAME: CheckpointHook, INTERVAL: 1, SAVE_LAST: True}
  EVAL_HOOKS:
    - {NAME: ProbeDataHook, PROB_INTERVAL: 1}
    - {NAME: ConformanceScaleHook, SCALE: 1e-1}
"""


@about("update")
def scepter_configuration(kit: Kit, folder: Path) -> None:
    @scepter.HOOKS.register_class()
    class ConformanceScaleHook(scepter.Hook):
        def __init__(self, cfg: Any, logger: Any = None) -> None:
            super().__init__(cfg, logger=logger)
            self.scale = cfg.get("SCALE", 1.0)

        def after_all_iter(self, solver: Any) -> None:
            value = self.scale * solver.agg_iter_outputs["eval"]["loss"]
            solver.register_probe({"scaled": scepter.ProbeData(value)})
            scepter.barrier()
            if scepter.we.rank == 0:
                scepter.FS.put_object(str(value), f"{solver.work_dir}/own/{solver.total_iter}")

    (folder / "solver.yaml").write_text(_SOLVER)
    hooks = scepter.load_hooks(folder / "solver.yaml")
    del scepter.HOOKS.classes["ConformanceScaleHook"]
    run = folder / "run"
    trainer = dot_trainer(kit, *hooks, work_dir=run)
    trainer.fit(rows(1, 3, 4, 6), ones(1), max_iters=2)
    close([float((run / f"own/{at}").read_text()) for at in (1, 2)], [-0.02, -0.05], "its files")
    equal(trainer.checkpoint_steps(), [1, 2], "checkpoints")
    expect("scaled" in (run / "val_probe/step-2/meta.json").read_text(), "The probe is missing.")


@about("checkpoints")
def a_named_checkpoint_is_never_pruned(kit: Kit, folder: Path) -> None:
    hooks: list[Any] = [cpu.CheckpointHook(2), modelscope.CheckpointHook(interval=2)]
    trainer = dot_trainer(kit, *hooks, CheckpointHook(keep=1), work_dir=folder)
    trainer.fit(ones(1), max_epochs=4)
    equal(trainer.checkpoint_steps(), [4], "our own checkpoints")
    for name in ("checkpoints/epoch_1.pth", "epoch_2.pth"):
        other = dot_trainer(kit)
        other.load_weights(folder / name)
        close(w_of(other), -0.2, f"w in {name}")


@about("schedule")
def a_hook_steps_the_scheduler(kit: Kit, folder: Path) -> None:
    def run(epochs: int) -> BaseTrainer:
        model = kit.dot([0.0])
        optimizer = kit.optimizer(model, "sgd", 0.8)
        held = LrHook(scheduler=kit.halving_scheduler(optimizer, 0.8), by="manual")
        hooks = [modelscope.LrSchedulerHook(), held]
        trainer = kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=folder)
        trainer.fit(ones(2), max_epochs=epochs)
        return trainer

    close(w_of(run(2)), -2.4, "w after two epochs")
    close(w_of(run(4)), -3.0, "w after a resume and two more")


@about("update")
def a_hook_makes_the_update(kit: Kit, folder: Path) -> None:
    class Updating(scepter.Hook):
        def after_iter(self, solver: Any) -> None:
            (2 * solver.loss).backward()
            solver.optimizer.step()
            getattr(solver.optimizer, "zero_grad" if kit.name == "torch" else "clear_grad")()

    hook: Any = Updating()
    trainer = dot_trainer(kit, hook, step_fn=forward_only(mean_output))
    history = trainer.fit(rows(1, 3), max_epochs=1)
    close(w_of(trainer), -0.8, "w")
    close(history["train/loss"], [-0.3], "the mean loss")
    with raises((ConfigError, HookcoreWarning), "forward_only"):  # type: ignore[arg-type]
        dot_trainer(kit, hook).fit(ones(1), max_epochs=1)


def _stock_hooks_on_a_rank(kit: Kit, rank: int, folder: Path) -> Any:
    gathered = []

    class Offering(scepter.Hook):
        def after_iter(self, solver: Any) -> None:
            solver.register_probe({"rank": rank, "listed": [rank, 9]})
            gathered.append(scepter.gather_data({"a": [rank]}))

    probes = scepter.ProbeDataHook(scepter.Config({"PROB_INTERVAL": 1}))
    best = modelscope.BestCkptSaverHook("loss", save_file_name="best.pth", restore_best=True)
    hooks: list[Any] = [Offering(), probes, best, modelscope.EvaluationHook()]
    trainer = dot_trainer(kit, *hooks, work_dir=folder)
    trainer.fit(PerRank(ones(1)), ones(2), max_epochs=2)
    return gathered[0]["a"], w_of(trainer)


@about("update")
def stock_hooks_on_two_ranks(kit: Kit, folder: Path) -> None:
    (first, w), (second, other_w) = on_ranks(kit, _stock_hooks_on_a_rank, folder)
    equal([first, second], [[0, 1], None], "what each rank has gathered")
    close([w, other_w], [-0.1, -0.1], "the restored w")
    meta = json.loads((folder / "train_probe/step-1/meta.json").read_text())
    equal(meta, {"BaseSolver_listed": [0, 9, 1, 9], "BaseSolver_rank": [0, 1]}, "the probes")
