"""The steps of an evaluation or a prediction, and the loop over them. `Driver` calls the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Row, Source
from hookcore._data.batches import on_host
from hookcore._data.sources import is_one_shot
from hookcore._run.run import Run
from hookcore._state.metrics import MOST_UNREAD, add_rows, mean_of


def check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "train"):
        raise ConfigError(f'The evaluation needs a name other than "train", not {name!r}.')


class Pass:
    """When `scope` closes, all that training depends on is as it was."""

    def __init__(self, run: Run, scope: ExitStack, mode: str, name: str) -> None:
        state = run.state
        self._state, self._phase, self._engine = state, state.phase, state.engine
        self._fire, self._mode = run.hooks.fire, mode
        self._rows: list[Row] = []
        self._totals: dict[str, list[float]] = {}
        self._ahead: list[Any] | None = None
        self.batches: Iterator[Any] | None = None
        self.count = 0
        scope.enter_context(state.phase.apart(mode, name))
        scope.enter_context(state.weights.for_one_pass())
        scope.enter_context(state.engine.weights.evaluating())
        self._buffers = scope.enter_context(ExitStack())

    def begin(self, source: Source | None, length: int | None = None) -> None:
        self._fire(f"before_{self._mode}_epoch")
        self._buffers.enter_context(self._engine.weights.keeping_buffers())
        self.batches = None if source is None else source.open(0)
        self._phase.is_last_batch = lambda: (
            self.count == length or (source is not None and not self._look_ahead())
        )

    def _look_ahead(self) -> list[Any]:
        if self._ahead is None:
            self._ahead = list(islice(self.batches or (), 1))
        return self._ahead

    def next_batches(self) -> list[Any]:
        """A list of the next batch; empty at the end."""
        taken = self._look_ahead()
        self._ahead = None if taken else []
        return taken

    def begin_iter(self, batches: list[Any]) -> None:
        self._phase.index, self._phase.batches, self.count = self.count, batches, self.count + 1
        self._fire(f"before_{self._mode}_iter")

    def record(self, outputs: Any, row: Row | None) -> None:
        self._phase.outputs = outputs
        if row is not None:
            self._rows.append(row)
            if len(self._rows) >= MOST_UNREAD:
                self._read()

    def end_iter(self) -> None:
        self._fire(f"after_{self._mode}_iter")

    def end(self, data: Any = None, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """Put the weighted means over all ranks, and `results`, among the metrics."""
        name = self._phase.eval_name
        self._buffers.close()
        if not self._engine.ranks.maximum([self.count])[0]:
            cause = " It is a one-shot iterator, and has been used up." if is_one_shot(data) else ""
            what = "prediction" if self._mode == "predict" else f"evaluation ({name})"
            raise ConfigError(f"The data for {what} is empty: it gave no batch.{cause}")
        means = {**self._means(), **(results or {})} if self._mode == "val" else {}
        means = {f"{name}/{metric}": value for metric, value in means.items()}
        self._state.log(means)
        self._fire(f"after_{self._mode}_epoch")
        return means

    def _read(self) -> None:
        rows, self._rows = self._rows, []
        numbers = self._engine.tensors.read([values for _, values in rows])
        add_rows(self._totals, zip((layout for layout, _ in rows), numbers, strict=True))

    def _means(self) -> dict[str, float]:
        self._read()
        totals: dict[str, list[float]] = {}
        for theirs in self._engine.ranks.all_gather(self._totals):
            for name, (weighted_sum, weight) in theirs.items():
                total = totals.setdefault(name, [0.0, 0.0])
                total[:] = total[0] + weighted_sum, total[1] + weight
        return {name: mean_of(total) for name, total in totals.items()}

    def loop(self, forward: Callable[[Any, int], Any], keep: Callable[[Any], None]) -> None:
        """Give `keep` what `forward` returns for each batch and its index over all ranks."""
        engine, phase = self._engine, self._phase
        while True:
            batches = self.next_batches()
            if engine.weights.forward_communicates and (spare := self._spare_batch(batches)):
                forward(spare[0], self.count)
                continue
            if not batches:
                return
            self.begin_iter(batches)
            batch = phase.batches[-1] = engine.tensors.to_device(phase.batches[-1])
            keep(forward(batch, phase.index * engine.ranks.world_size + engine.ranks.rank))
            self.end_iter()

    def _spare_batch(self, batches: list[Any]) -> list[Any]:
        """A batch for a rank that has run out while the others of a sharded model go on."""
        ranks, tensors = self._engine.ranks, self._engine.tensors
        if not all(ranks.maximum([bool(batches), not batches])):
            return []
        offered = next(filter(None, ranks.all_gather(on_host(batches, tensors))))
        return [] if batches else tensors.to_device(offered)


def evaluate(
    run: Run, data: Any, source: Source, name: str = "val", seed: int | None = None
) -> dict[str, float]:
    with run.state.random.forked(seed), ExitStack() as scope:
        current = Pass(run, scope, "val", name)
        current.begin(source)
        current.loop(run.evaluator(), lambda result: current.record(*result))
        return current.end(data)


def predict(run: Run, data: Any, source: Source, fn: Any, seed: int | None) -> list[Any]:
    engine, results = run.state.engine, []

    def keep(outputs: Any) -> None:
        results.append(on_host(outputs, engine.tensors))
        current.record(outputs, None)

    with run.state.random.forked(seed), ExitStack() as scope:
        current = Pass(run, scope, "predict", "val")
        current.begin(source)
        current.loop(engine.predictor(fn), keep)
        current.end(data)
    # The ranks took batches in turn, so taking their results in turn restores the order.
    shares = engine.ranks.all_gather(results)
    return [it[at] for at in range(max(map(len, shares))) for it in shares if at < len(it)]


def validation(run: Run, val_data: Any) -> Callable[[], object] | None:
    """The evaluation that a boundary makes."""
    if val_data is None:
        return None
    run.evaluator()  # raises now if there is nothing to evaluate with
    source = run.state.data.read_val_data(val_data)
    return lambda: evaluate(run, val_data, source)
