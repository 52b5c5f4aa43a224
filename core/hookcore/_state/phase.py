"""What a run is doing at this moment. None of it lasts until a boundary, so none is saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Phase:
    def __init__(self) -> None:
        self.task: str | None = None
        self.is_epoch_ending = self.is_trial = False
        self.passes: list[str] = []
        """The names of the evaluations that are under way, the outermost first."""
        self.was_window_read = False
        self.is_epochs_last = False
        """Whether a host that reads the data has said that the epoch has no further batch."""
        self.has_own_weight = False
        """Whether a `step_fn` or a user's loop has counted a batch by its "weight"."""
        self.reported: list[dict[str, Any]] | None = None
        """If a hook wants them: all that a `step_fn` or a user's loop gave in this iteration."""
        self._enter("train", "val")

    def _enter(self, mode: str, eval_name: str) -> None:
        self.mode, self.eval_name = mode, eval_name
        self.index = 0
        """The batch's place in an evaluation or a prediction."""
        self.length: int | None = None
        """How many batches that pass has on this rank, if it is known."""
        self.batches: list[Any] = []
        self.outputs: Any = None
        """What a pass's function, a `step_fn` or a user's own loop has returned."""
        self.logged: list[tuple[str, Any]] = []
        """What hooks have logged in this evaluation, until the pass takes it."""
        self.is_last_batch: Callable[[], bool] = lambda: False

    @contextmanager
    def apart(self, mode: str, eval_name: str) -> Iterator[None]:
        """A pass, after which what it has interrupted is back."""
        before = self.mode, self.eval_name, self.index, self.batches, self.outputs
        rest = self.is_last_batch, self.logged, self.passes, self.length
        self._enter(mode, eval_name)
        self.passes = [*self.passes, eval_name] if mode == "val" else self.passes
        try:
            yield
        finally:
            self.mode, self.eval_name, self.index, self.batches, self.outputs = before
            self.is_last_batch, self.logged, self.passes, self.length = rest
