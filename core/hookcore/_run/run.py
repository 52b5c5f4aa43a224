"""A trainer's state and hooks, joined: what every step of a run is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Row
from hookcore._hook.dispatch import Dispatcher
from hookcore._run.updater import Updater
from hookcore._state.registry import Registry
from hookcore._state.run_state import RunState


class Run(NamedTuple):
    state: RunState
    hooks: Dispatcher
    updater: Updater
    registry: Registry
    evaluator: Callable[[], Callable[[Any, int], tuple[dict[str, Any], Row]]]
    work_dir: Path | None

    @contextmanager
    def call(self, task: str) -> Iterator[None]:
        """`before_run`, then `after_run` or `on_error`, and always `teardown`."""
        hooks, phase = self.hooks, self.state.phase
        phase.task, phase.mode = task, {"fit": "train", "evaluate": "val"}.get(task, task)
        try:
            try:
                hooks.fire("before_run")
                hooks.refresh()
                yield
                hooks.fire("after_run")
                if task != "fit":
                    self.state.metrics.pass_over()
            except BaseException as error:
                self.state.engine.ranks.abandon()
                _attach(hooks.fire_all("on_error", error) + hooks.fire_all("teardown"), error)
                raise
            if failures := hooks.fire_all("teardown"):
                _attach(failures[1:], failures[0])
                raise failures[0]
        finally:
            phase.task, phase.mode = None, "train"

    def check_ranks_agree(self, what: str, own: Any) -> None:
        everyone = self.state.engine.ranks.all_gather(own)
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                raise ConfigError(
                    f"The ranks have different {what}: rank 0 has {everyone[0]}, and rank {rank} "
                    f"has {theirs}. Give all ranks the same, and use trainer.is_main in a hook "
                    "for what only one should do."
                )


def run_of(trainer: Any) -> Run:
    """For hookcore's own front ends. Hooks and users have the trainer's public names."""
    run: Run = trainer.__hookcore_run__()
    return run


def _attach(later_errors: list[Exception], error: BaseException) -> None:
    for later in later_errors:
        where = " ".join(getattr(later, "__notes__", ()))
        error.add_note(f"Clean-up then failed with {later!r}. {where}")
