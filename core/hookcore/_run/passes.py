"""The steps of an evaluation or a prediction, and the loop over them. `Driver` calls the same."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from hookcore._contracts.errors import ConfigError, warn
from hookcore._contracts.host import Concern
from hookcore._contracts.protocols import Row, Source
from hookcore._data.batches import on_host
from hookcore._data.sharing import check_shared
from hookcore._data.sources import is_one_shot, source_for, unwrapped
from hookcore._run.run import Run
from hookcore._run.signals import exception_for, may_be_given_up
from hookcore._state.data import sets_in
from hookcore._state.metrics import MOST_UNREAD, add_rows, add_totals, mean_of

_TURNS_BETWEEN_LOOKS = 2


def check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "train"):
        raise ConfigError(f'The evaluation needs a name other than "train", not {name!r}.')


class Pass:
    """When `scope` closes, all that training depends on is as it was."""

    def __init__(
        self, run: Run, scope: ExitStack, mode: str, name: str, *, is_driven: bool = False
    ) -> None:
        """A pass that `is_driven` in a host is the host's own, and any other is a hook's."""
        state = run.state
        self._host_owns = state.hosting.owns if is_driven else frozenset()
        self._guest_of = None if is_driven else state.hosting.host
        self._hooks_draws = state.random.side_stream()
        self._state, self._phase, self._engine = state, state.phase, state.engine
        self._hooks, self._mode = run.hooks, mode
        self._rows: list[Row] = []
        self._totals: dict[str, list[float]] = {}
        self._logged: list[Row] = []
        self._logged_totals: dict[str, list[float]] = {}
        self._early: list[tuple[str, Any]] = []
        self._row: Row | None = None
        self._ahead: list[Any] | None = None
        self.batches: Iterator[Any] | None = None
        self.count = 0
        self.heeds_signals = False
        self.max_batches: int | None = None
        """Over all ranks."""
        scope.enter_context(state.progress.spent.on("evaluation"))
        scope.enter_context(state.phase.apart(mode, name))
        scope.enter_context(state.apart_from_training())
        if Concern.MODES not in self._host_owns:
            scope.enter_context(state.engine.weights.evaluating())
        self._around_batches = scope.enter_context(ExitStack())

    def _fire(self, stage: str) -> None:
        """The draws of a host that owns the RNG state stand, so those of hooks are kept apart."""
        if Concern.SEEDING in self._host_owns and self._hooks.calls[stage]:
            with self._hooks_draws():
                self._hooks.fire(stage)
        else:
            self._hooks.fire(stage)

    def begin(self, source: Source | None, length: int | None = None) -> None:
        self._fire(f"before_{self._mode}_epoch")
        self._early, self._phase.logged = self._phase.logged, []
        if Concern.MODES not in self._host_owns:
            self._around_batches.enter_context(self._engine.weights.keeping_buffers())
        if self._guest_of is not None:
            self._around_batches.enter_context(self._guest_of.leaving_no_trace())
        self.batches = None if source is None else source.open(0)
        share = sys.maxsize
        if self.batches is not None and self.max_batches is not None:
            ranks = self._engine.data_ranks  # they take batches in turn
            share = len(range(ranks.rank, self.max_batches, ranks.world_size))
            self.batches = islice(self.batches, share)
        known = length if source is None else source.length()
        self._phase.length = known and min(known, share)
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
        self._phase.outputs, self._row = outputs, row
        if row is not None:
            self._rows.append(row)
            if len(self._rows) >= MOST_UNREAD:
                self._read()

    def end_iter(self) -> None:
        self._fire(f"after_{self._mode}_iter")
        if self._phase.logged:  # these count with the batch's weight, like its own metrics
            values, self._phase.logged = dict(self._phase.logged), []
            weight = 1.0 if self._row is None else self._row[1][0]
            self._logged.append(((tuple(values), 0), [weight, *values.values()]))
        self._row = None

    def end(self, data: Any = None, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """Put the weighted means over all ranks, and `results`, among the metrics."""
        name = self._phase.eval_name
        self._around_batches.close()
        if not self._engine.data_ranks.maximum([self.count])[0]:
            cause = " It is a one-shot iterator, and has been used up." if is_one_shot(data) else ""
            what = "prediction" if self._mode == "predict" else f"evaluation ({name})"
            raise ConfigError(f"The data for {what} is empty: it gave no batch.{cause}")
        if self._mode != "val":
            self._fire(f"after_{self._mode}_epoch")
            return {}
        self._read()
        own, logged = self._means()
        self._state.log(
            logged | {f"{name}/{k}": it for k, it in {**own, **(results or {})}.items()}
        )
        self._fire("after_val_epoch")
        found = {k: it for k, it in self._early + self._phase.logged if k.startswith(f"{name}/")}
        tensors = self._engine.tensors
        if any(map(tensors.is_tensor, found.values())):
            return dict(zip(found, tensors.read([list(found.values())])[0], strict=True))
        return found

    def _read(self) -> None:
        for rows, totals in ((self._rows, self._totals), (self._logged, self._logged_totals)):
            numbers = self._engine.tensors.read([values for _, values in rows]) if rows else []
            add_rows(totals, zip((layout for layout, _ in rows), numbers, strict=True))
            rows.clear()

    def _means(self) -> list[dict[str, float]]:
        """Over all ranks: those of the batches' own metrics, and those of what hooks logged."""
        both: list[dict[str, list[float]]] = [{}, {}]
        for theirs in self._engine.data_ranks.all_gather((self._totals, self._logged_totals)):
            for totals, own in zip(both, theirs, strict=True):
                add_totals(totals, own)
        return [{name: mean_of(total) for name, total in totals.items()} for totals in both]

    def loop(self, forward: Callable[[Any, int], Any], keep: Callable[[Any], None]) -> None:
        """Give `keep` what `forward` returns for each batch and its index over all ranks."""
        engine, phase = self._engine, self._phase
        for turn in itertools.count():
            if self.heeds_signals and turn % _TURNS_BETWEEN_LOOKS == 0:
                self._look_for_a_signal(is_done=False)
            batches = self._next_unless_stalled() if self.heeds_signals else self.next_batches()
            if engine.shared_samples and not turn:
                check_shared(batches, engine)
            if engine.weights.forward_communicates and (spare := self._spare_batch(batches)):
                forward(spare[0], self.count)
                continue
            if not batches:
                while self.heeds_signals and self._look_for_a_signal(is_done=True):
                    pass  # the other ranks have more
                return
            self.begin_iter(batches)
            batch = phase.batches[-1] = engine.tensors.to_device(phase.batches[-1])
            keep(
                forward(batch, phase.index * engine.data_ranks.world_size + engine.data_ranks.rank)
            )
            self.end_iter()

    @may_be_given_up
    def _next_unless_stalled(self) -> list[Any]:
        return self.next_batches()

    def _look_for_a_signal(self, *, is_done: bool) -> bool:
        """Raise on all ranks if one has had a signal. True while any has more to evaluate."""
        requests = self._state.requests
        received, is_busy = self._engine.data_ranks.maximum([requests.signal, not is_done])
        if received and is_busy:
            requests.signal = int(received)
            raise exception_for(requests.signal)
        return bool(is_busy)

    def _spare_batch(self, batches: list[Any]) -> list[Any]:
        """A batch for a rank that has run out while the others of a sharded model go on."""
        ranks, tensors = self._engine.data_ranks, self._engine.tensors
        if not all(ranks.maximum([bool(batches), not batches])):
            return []
        offered = next(filter(None, ranks.all_gather(on_host(batches, tensors))))
        return [] if batches else tensors.to_device(offered)


def evaluate(
    run: Run,
    data: Any,
    source: Source,
    name: str,
    seed: int | None = None,
    *,
    heeds_signals: bool = False,
    max_batches: int | None = None,
) -> dict[str, float]:
    with run.state.random.forked(seed), ExitStack() as scope:
        current = Pass(run, scope, "val", name)
        current.heeds_signals, current.max_batches = heeds_signals, max_batches
        current.begin(source)
        current.loop(
            run.state.part_sizes.in_parts(run.evaluator()), lambda result: current.record(*result)
        )
        return current.end(data)


def evaluate_for_user(
    run: Run, data: Any, name: str, seed: int | None
) -> Callable[[], dict[str, float]]:
    """Check a call of `trainer.evaluate`, and return what makes it."""
    check_name(name)
    run.evaluator()
    state, results = run.state, {}
    sets = sets_in(data) if isinstance(data, Mapping) else {name: data}
    sources = {
        it: source_for(sets[it], "The data to evaluate", state.engine, training=False)
        for it in sets
    }

    def call() -> dict[str, float]:
        for wanted, source in sources.items():
            used = _free_name(run, wanted, sets[wanted])
            with closing(source):
                means = evaluate(run, sets[wanted], source, used, seed)
            results.update({wanted + key.removeprefix(used): it for key, it in means.items()})
        return results

    return call


def _free_name(run: Run, name: str, data: Any) -> str:
    """Monitors and logs would take other data's results for those of the validation set."""
    phase = run.state.phase
    own = sets_in(run.state.data.val).get(name) if phase.task == "fit" else None
    if unwrapped(data) is unwrapped(own):
        return name
    fix = 'Give it a name of its own, as in evaluate(data, name="test").'
    if name not in phase.passes and own is None:
        return name
    free = f"nested-{name}" if name in phase.passes else f"other-{name}"
    warn(
        f"The name {name!r} is in use for other data, so this evaluation is logged as {free}. {fix}"
    )
    return _free_name(run, free, data)


def predict(
    run: Run, data: Any, source: Source, fn: Any, seed: int | None, *, keeps: bool
) -> list[Any]:
    engine, results = run.state.engine, []

    def keep(outputs: Any) -> None:
        if keeps:
            results.append(on_host(outputs, engine.tensors))
        current.record(outputs, None)

    with run.state.random.forked(seed), closing(source), ExitStack() as scope:
        current = Pass(run, scope, "predict", "val")
        current.begin(source)
        current.loop(engine.predictor(fn), keep)
        current.end(data)
    # The ranks took batches in turn, so taking their results in turn restores the order.
    shares = engine.data_ranks.all_gather(results)
    return [it[at] for at in range(max(map(len, shares))) for it in shares if at < len(it)]


def validation(run: Run, val_data: Any) -> Callable[[], object] | None:
    """The evaluation that a boundary makes."""
    if val_data is None:
        return None
    run.evaluator()  # raises now if there is nothing to evaluate with
    sets, sources = sets_in(val_data), run.state.data.read_val_data(val_data)
    limit = run.state.data.max_val_batches
    return lambda: [
        evaluate(run, sets[name], source, name, heeds_signals=True, max_batches=limit)
        for name, source in sources.items()
    ]
