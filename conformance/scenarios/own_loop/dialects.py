"""Hooks that were written for cpu, modelscope and scepter."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, HookcoreWarning, PerRank
from hookcore.compat import cpu, forward_only, modelscope, scepter
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    dot_trainer,
    mean_output,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, LrHook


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
