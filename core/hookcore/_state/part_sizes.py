"""The sizes that `micro_batch` has come to on this rank, and evaluation in such parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hookcore._contracts.protocols import Engine, Row
from hookcore._data.cutting import cut
from hookcore._data.micro_batches import Parts, PartSize
from hookcore._data.outputs import make_row
from hookcore._data.random_state import RandomState
from hookcore._data.sizes import leading_size
from hookcore._state.optimizers import Optimizers

Evaluator = Callable[[Any, int], tuple[dict[str, Any], Row]]

_ADVICE = (
    'If a batch is too large, BackwardHook(micro_batch="auto") computes it in parts that fit, and '
    "makes the same update."
)
_BATCHES_OF_A_PASS = 2**22
"""A part's index lies beyond any batch's, so that it gets random draws of its own."""


class PartSizes:
    """Evaluation has its own, so that it changes nothing for training."""

    def __init__(self, engine: Engine, optimizers: Optimizers) -> None:
        self._engine, self._optimizers = engine, optimizers
        self._automatic = PartSize("auto", "evaluation")

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Around a whole call, since JAX may raise a lack of memory again in any clean-up."""
        try:
            yield
        except Exception as error:
            is_new = _ADVICE not in getattr(error, "__notes__", ())
            could_help = is_new and self._optimizers.options.micro_batch is None
            if could_help and self._engine.tensors.is_out_of_memory(error):
                error.add_note(_ADVICE)
            raise

    @property
    def in_training(self) -> int | None:
        """The most samples that every optimizer's passes take at once. None for whole batches."""
        sizes = (it.part_size and it.part_size.most for it in self._optimizers.steps.values())
        return min(filter(None, sizes), default=None)

    def total(self, count: Callable[[Any], float], batch: Any) -> float:
        """The sum over training's parts of `batch`, of which only the last may be smaller. Each
        rank makes as many calls, since a layer may talk to the others."""
        if (most := self.in_training) is None:
            return count(batch)
        parts = cut(batch, most)
        return count(parts[0]) * (len(parts) - 1) + count(parts[-1])

    def in_parts(self, evaluate: Evaluator) -> Evaluator:
        option = self._optimizers.options.micro_batch
        if option is None:
            return evaluate
        if isinstance(option, int):
            return partial(self._evaluate, evaluate, option)
        if self._engine.weights.forward_communicates:  # one rank could not try again alone
            return partial(self._evaluate, evaluate, self.in_training)
        return partial(self._evaluate_what_fits, evaluate)

    def _evaluate(self, evaluate: Evaluator, most: int | None, batch: Any, index: int) -> Any:
        engine, parts = self._engine, Parts([batch], most)
        if engine.weights.forward_communicates:
            parts.pad(int(engine.ranks.maximum([len(parts)])[0]))
        if len(parts) == 1:
            return evaluate(batch, index)
        each = {
            at: evaluate(part, (index + at * _BATCHES_OF_A_PASS) % 2**32)[0]
            for at, part in enumerate(parts)
        }
        outputs = parts.joined(each, engine.tensors)[0]
        return outputs, make_row(outputs, leading_size(batch), engine.tensors)

    def _evaluate_what_fits(self, evaluate: Evaluator, batch: Any, index: int) -> Any:
        tensors, random = self._engine.tensors, RandomState(self._engine.random)

        def work() -> Any:
            outputs, row = self._evaluate(evaluate, self._automatic.most, batch, index)
            tensors.raise_late_errors(row[1])
            return outputs, row

        return self._automatic.attempt(work, [batch], tensors, partial(random.set, random.get()))

    def state_dict(self) -> dict[str, Any] | None:
        if self._optimizers.options.micro_batch != "auto":
            return None
        training = {name: it.part_size.most for name, it in self._optimizers.steps.items()}
        return {"training": training, "evaluation": self._automatic.most}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._optimizers.options.micro_batch == "auto":
            self._automatic.most = state["evaluation"]
            for name, step in self._optimizers.steps.items():
                step.part_size.most = state["training"].get(name)
