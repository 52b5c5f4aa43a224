"""Figures of the layers, of the machine and of the tokens."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, ConfigError, NonFiniteError, UnsupportedError
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import at_step, dot_trainer, logged_rows, ones, pair_trainer
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, FreezeHook, LayerStatsHook, LogHook, SystemStatsHook


def _layer_stats(kit: Kit, rank: int, folder: Path, every: Any) -> Any:
    hooks = LayerStatsHook(every), LogHook(1)
    trainer = dot_trainer(kit, *hooks, w=[6.0, 8.0], lr=0.2, work_dir=folder)
    trainer.fit(ArrayLoader(np.array([[3, 4]] * 2 * trainer.world_size, "f4"), 1), max_epochs=2)
    trainer.barrier()
    names = "step", "weight_norm/w", "grad_norm/w", "update_ratio/w"
    return [[row[it] for it in names] for row in logged_rows(folder) if names[1] in row]


_LAYER_STATS = [[2, 8, 5, 1 / 9], [4, 6, 5, 1 / 7]]  # each update takes 1 off a norm of 10


@scenario
def layer_statistics_follow_from_arithmetic(kit: Kit, folder: Path) -> None:
    for every in (2, "1 epoch"):
        close(_layer_stats(kit, 0, folder / str(every), every), _LAYER_STATS, "the rows")


@scenario
def layer_statistics_on_several_ranks(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _layer_stats, folder, 2), [_LAYER_STATS] * 2, "the rows")


@scenario
def layer_statistics_heed_the_pattern_and_frozen_parts(kit: Kit, folder: Path) -> None:
    def names(*hooks: Any) -> list[str]:
        history = pair_trainer(kit, *hooks).fit(ones(1), max_epochs=1)
        return sorted(it for it in history if it.endswith(".w"))

    # No ratio, since the weights were 0.
    equal(names(LayerStatsHook(1, "b")), ["grad_norm/b.w", "weight_norm/b.w"])
    wanted = ["grad_norm/b.w", "weight_norm/a.w", "weight_norm/b.w"]
    equal(names(LayerStatsHook(1), FreezeHook("a")), wanted)
    with raises(ConfigError, "'c' matches nothing"):
        names(LayerStatsHook(9, "c"))


@scenario
def the_first_tensor_that_is_not_finite_is_named(kit: Kit, folder: Path) -> None:
    def spoil(trainer: Any) -> None:
        trainer.map_gradients(lambda name, gradient: gradient * np.nan, "b")

    hooks = at_step(1, spoil, "before_update"), LayerStatsHook(1)
    finding = "at step 2, the first tensor that is not finite is b.w, in its gradient"
    with warns(finding), raises(NonFiniteError, finding):
        pair_trainer(kit, *hooks).fit(ones(4), max_epochs=1)


@scenario
def the_machines_use_is_logged(kit: Kit, folder: Path) -> None:
    try:
        import psutil
    except ModuleNotFoundError:
        raise UnsupportedError("psutil is not installed.") from None

    trainer = dot_trainer(kit, SystemStatsHook(2), LogHook(1), work_dir=folder)
    trainer.fit(ones(4), max_epochs=1)
    found = [it for it in logged_rows(folder) if "system/process_memory_bytes" in it]
    equal([it["step"] for it in found], [2, 4], "the steps")
    wanted = {
        "process_memory_bytes": psutil.Process().memory_info().rss,
        "available_memory_bytes": psutil.virtual_memory().available,
        "disk_free_bytes": psutil.disk_usage(str(folder)).free,
    }
    for name, value in wanted.items():
        expect(0.5 < found[-1][f"system/{name}"] / value < 2, f"{name} is not about {value}.")
    expect(found[-1]["system/process_cpu_percent"] >= 0, "The use of the CPU is negative.")


def _loss_of_tokens(model: Any, batch: Any) -> Any:
    return {"loss": model(batch).mean(), "weight": batch.sum()}


def _tokens_a_sample(kit: Kit, rank: int, folder: Path, accumulate: int = 1, **options: Any) -> Any:
    hooks = LogHook(2), BackwardHook(accumulate=accumulate)
    trainer = dot_trainer(kit, *hooks, work_dir=folder, **options)
    lengths = np.repeat(np.array([7, 3], "f4"), 4 * accumulate * trainer.world_size)
    trainer.fit(ArrayLoader(lengths[:, None], 2), max_epochs=1)
    trainer.barrier()
    found = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [it.get("time/tokens_per_second", 0) / it["time/samples_per_second"] for it in found]


@scenario
def tokens_a_second_are_logged_if_the_loss_has_a_weight(kit: Kit, folder: Path) -> None:
    close(_tokens_a_sample(kit, 0, folder / "none"), [0, 0], "tokens without a weight")
    for accumulate in (1, 2):
        found = _tokens_a_sample(
            kit, 0, folder / str(accumulate), accumulate, loss_fn=_loss_of_tokens
        )
        close(found, [7, 3], "the tokens of a sample")


def _tokens_on_a_rank(kit: Kit, rank: int, folder: Path) -> Any:
    return _tokens_a_sample(kit, rank, folder, loss_fn=_loss_of_tokens)


@scenario
def tokens_count_over_all_ranks(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _tokens_on_a_rank, folder), [[7, 3]] * 2, "the tokens of a sample")
