"""Passes over data that do not train: evaluation and prediction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError
from hookcore._data.sources import is_one_shot
from hookcore._state.metrics import MOST_UNREAD, add_rows, mean_of

if TYPE_CHECKING:
    from hookcore._trainer import BaseTrainer
    from hookcore.engine import Row, Source

_SET_ASIDE = ("mode", "eval_name", "inner_iter", "batches", "_own_outputs", "_is_last_batch")


def check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "train"):
        raise ConfigError(f'The evaluation needs a name other than "train", not {name!r}.')


@contextmanager
def apart_from_training(
    trainer: BaseTrainer, mode: str, name: str = "val", seed: int | None = None
) -> Iterator[None]:
    """Enter `mode`, and afterwards put back all that training depends on."""
    before = {field: getattr(trainer, field) for field in _SET_ASIDE}
    raw_weights, trainer._raw_weights = trainer._raw_weights, None
    trainer.mode, trainer.eval_name, trainer.inner_iter, trainer.batches = mode, name, 0, []
    trainer._own_outputs, trainer._is_last_batch = None, lambda: False
    try:
        with trainer._random.forked(seed), trainer._engine.weights.evaluating():
            yield
    finally:
        if trainer._raw_weights is not None:
            trainer._engine.weights.load(trainer._raw_weights)
        trainer._raw_weights = raw_weights
        for field, value in before.items():
            setattr(trainer, field, value)


class Means:
    """The weighted means of an evaluation's rows, over all ranks."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer
        self._rows: list[Row] = []
        self._totals: dict[str, list[float]] = {}

    def add(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) >= MOST_UNREAD:
            self._read()

    def record(self, others: Mapping[str, float] | None = None) -> dict[str, float]:
        """Put the means and `others` among the trainer's metrics, and return them."""
        self._read()
        totals: dict[str, list[float]] = {}
        for theirs in self._trainer.all_gather(self._totals):
            for name, (weighted_sum, weight) in theirs.items():
                total = totals.setdefault(name, [0.0, 0.0])
                total[:] = total[0] + weighted_sum, total[1] + weight
        prefix = self._trainer.eval_name
        means = {f"{prefix}/{name}": mean_of(total) for name, total in totals.items()}
        means.update(others or {})
        self._trainer.log(means)
        return means

    def _read(self) -> None:
        rows, self._rows = self._rows, []
        numbers = self._trainer._engine.tensors.read([values for _, values in rows])
        add_rows(self._totals, zip((layout for layout, _ in rows), numbers, strict=True))


def evaluate(
    trainer: BaseTrainer, data: Any, source: Source, name: str, seed: int | None = None
) -> dict[str, float]:
    evaluate_batch, means = trainer._evaluator(), Means(trainer)

    def process(batch: Any, index: int, counts: bool) -> Any:
        outputs, row = evaluate_batch(batch, index)
        if counts:
            means.add(row)
        return outputs

    with apart_from_training(trainer, "val", name, seed):
        _run_pass(trainer, data, source, process)
        results = means.record()
        trainer._dispatcher.fire("after_val_epoch")
    return results


def predict(
    trainer: BaseTrainer, data: Any, source: Source, fn: Any, seed: int | None
) -> list[Any]:
    predict_batch = trainer._engine.predictor(fn)
    results = []

    def process(batch: Any, index: int, counts: bool) -> Any:
        outputs = predict_batch(batch, index)
        if counts:
            results.append(trainer.to_numpy(outputs))
        return outputs

    with apart_from_training(trainer, "predict", seed=seed):
        _run_pass(trainer, data, source, process)
        trainer._dispatcher.fire("after_predict_epoch")
    # The ranks took batches in turn, so taking their results in turn restores the order.
    shares = trainer.all_gather(results)
    return [it[at] for at in range(max(map(len, shares))) for it in shares if at < len(it)]


def _run_pass(
    trainer: BaseTrainer, data: Any, source: Source, process: Callable[[Any, int, bool], Any]
) -> None:
    fire, mode, engine = trainer._dispatcher.fire, trainer.mode, trainer._engine
    before_iter, after_iter = f"before_{mode}_iter", f"after_{mode}_iter"
    fire(f"before_{mode}_epoch")
    count = 0
    with engine.weights.keeping_buffers():
        batches = _Peekable(source.open(0))
        trainer._is_last_batch = batches.is_empty
        in_lockstep = engine.weights.forward_communicates
        while True:
            window = batches.take()
            if in_lockstep:
                spare = _spare_batch(trainer, window)
                if spare:
                    process(spare[0], count, False)
                    continue
            if not window:
                break
            trainer.inner_iter, trainer.batches = count, window
            fire(before_iter)
            index = count * trainer.world_size + trainer.rank
            trainer._own_outputs = process(trainer.batch, index, True)
            fire(after_iter)
            count += 1
    if not engine.ranks.maximum([count])[0]:
        cause = " It is a one-shot iterator, and has been used up." if is_one_shot(data) else ""
        what = "prediction" if mode == "predict" else f"evaluation ({trainer.eval_name})"
        raise ConfigError(f"The data for {what} is empty: it gave no batch.{cause}")


def _spare_batch(trainer: BaseTrainer, window: list[Any]) -> list[Any]:
    """A batch for a rank that has run out while the others of a sharded model go on."""
    some_have, some_lack = trainer._engine.ranks.maximum([bool(window), not window])
    if not (some_have and some_lack):
        return []
    offered = next(filter(None, trainer.all_gather(trainer.to_numpy(window))))
    return [] if window else trainer._engine.tensors.to_device(offered)


class _Peekable:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._ahead: list[Any] | None = None

    def take(self) -> list[Any]:
        taken = list(islice(self._batches, 1)) if self._ahead is None else self._ahead
        self._ahead = None if taken else []
        return taken

    def is_empty(self) -> bool:
        if self._ahead is None:
            self._ahead = list(islice(self._batches, 1))
        return not self._ahead
