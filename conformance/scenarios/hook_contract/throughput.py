"""`ThroughputHook`, against arithmetic."""

import time
from pathlib import Path
from typing import Any

from hookcore import ArrayLoader, Hook
from hookcore.conformance._expect import equal, expect
from hookcore.conformance._fixtures import On, dot_trainer, mlp_trainer, ones, samples
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import ThroughputHook

# 4-8-2: each product forward and for its weight's gradient, and the second for its input's too.
_FOR_A_SAMPLE = 2 * (2 * 4 * 8 + 3 * 8 * 2)


def _logged(name: str) -> On:
    hook = On(after_train_epoch=lambda it: it.metrics.latest(f"throughput/{name}"))
    hook.priority = 99
    return hook


@scenario
def an_mlp_is_counted_with_its_short_batch(kit: Kit, folder: Path) -> None:
    hooks = ThroughputHook(every=3), (seen := _logged("flops_per_step"))
    trainer = mlp_trainer(kit, *hooks)
    trainer.fit(ArrayLoader(samples(9), 4), max_epochs=2)
    equal(seen.seen, [3.0 * _FOR_A_SAMPLE] * 2)
    expect("throughput/mfu" not in trainer.metrics, "A CPU has no known peak.")


@scenario
def counting_changes_nothing(kit: Kit, folder: Path) -> None:
    def weights(*hooks: Hook) -> Any:
        trainer = mlp_trainer(kit, *hooks, dropout=0.5, batchnorm=True)
        trainer.fit(ArrayLoader(samples(10), 4), max_epochs=2)
        return trainer.get_weights()

    equal(weights(ThroughputHook(every=1)), weights())


@scenario
def the_mfu_follows_from_given_flops(kit: Kit, folder: Path) -> None:
    slowly, seen = On(before_train_iter=lambda _: time.sleep(0.1)), _logged("mfu")
    trainer = dot_trainer(kit, ThroughputHook(1e6, 2e7, every=4), slowly, seen)
    began = time.perf_counter()
    trainer.fit(ones(4), max_epochs=1)
    least = 3 * 1e6 / (time.perf_counter() - began) / 2e7
    expect(least <= seen.seen[0] <= 0.5, f"{seen.seen} is not between {least} and 0.5.")


def _on_a_rank(kit: Kit, rank: int) -> Any:
    hooks = ThroughputHook(lambda batch: 100 + rank, every=2), (seen := _logged("flops_per_step"))
    dot_trainer(kit, *hooks).fit(ones(4), max_epochs=1)
    return seen.seen


@scenario
def the_flops_are_those_of_all_ranks(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _on_a_rank), [[201.0]] * 2)
