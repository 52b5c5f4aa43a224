"""Windows of training batches, and the position among them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Borrowed, Engine, RepeatedLast
from hookcore._data.batches import on_host
from hookcore._data.carried import Carried
from hookcore._data.division import Division
from hookcore._data.draws import Draws
from hookcore._data.parts import parts_of
from hookcore._data.prefetch import Prefetcher
from hookcore._data.random_state import RandomState
from hookcore._data.replay import next_batches, shared_generators
from hookcore._data.sharing import check_shared
from hookcore._data.sources import StreamSource, is_one_shot, source_for, unwrapped

_OF_THE_BATCHES = ("kind", "number of batches", "accumulate", "batch size", "sampler")


class Feed:
    """Gives the loop `window` batches at a time. Nothing is read ahead unless someone asks."""

    def __init__(
        self, data: Any, window: int, engine: Engine, global_batch: int | None = None
    ) -> None:
        self.data = data
        self._ranks, self._random = engine.data_ranks, RandomState(engine.random)
        self._source = source_for(data, "train_data", engine, training=True)
        self._division = Division(self._source, engine.data_ranks, global_batch)
        self.window = self._division.window(window, data)
        self._carried = Carried(unwrapped(data))
        self._has_peers = engine.ranks.world_size > 1
        self._engine, self._depth = engine, 0
        self._draws: Draws | None = None
        self._prefetcher: Prefetcher | None = None
        self._batches: Iterator[Any] | None
        self.begin(0)
        self.measure()
        if self._length == 0 and self._exact:
            raise self._empty()

    def measure(self) -> None:
        """Ask for the length, which may change from epoch to epoch."""
        own = self._division.length()
        everyone = self._ranks.all_gather((own, self._source.exact))
        lengths = [length for length, _ in everyone if length is not None]
        self._length = max(lengths) if len(lengths) == len(everyone) else None
        self._shortest = min(lengths, default=0)
        self._exact = all(exact for _, exact in everyone)
        self._agrees = self._has_peers and not self._exact

    @property
    def iters_per_epoch(self) -> int | None:
        return -(-self._length // self.window) if self._length else None

    def prefetch(self, depth: int) -> None:
        """Read so many batches ahead, within each epoch."""
        self._depth = depth
        if self._prefetcher is not None:
            self._prefetcher.read_ahead(depth)
        elif self._batches is not None:
            self._batches = self._prefetched(self._batches)

    def _prefetched(self, batches: Iterator[Any]) -> Iterator[Any]:
        if not self._depth:
            return batches
        draws = self._draws = self._draws or Draws(unwrapped(self.data), self._engine)
        self._prefetcher = Prefetcher(batches, self._source, self._engine, draws, self._depth)
        return self._prefetcher

    def _stop_prefetching(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.stop()

    def _source_state(self) -> Any:
        return (self._prefetcher or self._source).state()

    def begin(self, epoch: int) -> None:
        self._stop_prefetching()
        self._epoch, self.position, self._division.cut = epoch, 0, None
        self._batches = None
        self._ended = self._is_spent = False
        """The epoch's data, and this rank's own."""
        self._ahead: list[Any] = []
        self._before_ahead: dict[str, Any] | None = None
        self._random_at_start: dict[str, Any] | None = None
        self._carried_at_start: dict[str, Any] | None = None
        self._all_have_more = False
        self._verdict: Callable[[], Sequence[float]] | None = None

    @property
    def is_open(self) -> bool:
        return self._batches is not None

    def fetch(self) -> list[Any]:
        """The next window: shorter at the epoch's end, and then empty."""
        if self._verdict is not None:
            self._take_verdict()
        if self._ended:
            return []
        window = []
        if self._ahead:
            window, self._ahead, self._before_ahead = self._ahead, [], None
        lacking = self.window - len(window)
        if lacking and not self._is_spent:
            for batch in self._open() if self._batches is None else self._batches:
                window.append(batch)
                if not (lacking := lacking - 1):
                    break
        self.position += len(window)
        return self._maybe_last(window) if lacking or self._has_peers else window

    def exhausted(self) -> bool:
        """Whether the epoch has no further batch. This sends no message."""
        self._take_verdict()
        if self._exact:
            return self._ended or self.position == self._length
        if not (self._ended or self._is_spent or self._ahead or self._batches is None):
            self._look_ahead(self._batches)
        return self._ended

    def _open(self) -> Iterator[Any]:
        self._random_at_start, self._carried_at_start = self._random.get(), self._carried.state()
        self._batches = self._prefetched(self._division.open(self._epoch))
        return self._batches

    def _look_ahead(self, batches: Iterator[Any]) -> None:
        # A checkpoint may fall before this batch is used; it must then be read again.
        before = {"random": self._random.get(), "source": copy.deepcopy(self._source_state())}
        self._ahead = list(islice(batches, 1))
        self._before_ahead = before if self._ahead else None
        self._is_spent = not self._ahead
        self._ended = self._is_spent and not self._has_peers

    def _maybe_last(self, window: list[Any]) -> list[Any]:
        self._is_spent |= len(window) < self.window
        if self._has_peers:
            window = self._with_peers(window)
        else:
            self._ended = self._is_spent
        if self.position == 0:
            raise self._empty()
        if window and self._source.repeats_last_batch and self.exhausted():
            return RepeatedLast(window)
        return window

    def _with_peers(self, window: list[Any]) -> list[Any]:
        """The epoch lasts until the longest rank's data has ended."""
        start = self.position - len(window)
        if self._engine.shared_samples and (start // self.window).bit_count() <= 1:
            check_shared(window, self._engine)  # in iterations 0, 1, 2, 4 and so on
        if self._agrees:
            if not self._is_spent and self._batches is not None:
                self._look_ahead(self._batches)
            available = len(window) + len(self._ahead)
            self._verdict = self._ranks.maximum_later([available, -available])
            # A window that every rank is known to have need not wait for the answer.
            if self.window == 1 and self._all_have_more:
                return window
            most, least = self._take_verdict()
        else:
            most, least = (self._length or 0) - start, self._shortest - start
            self._ended = most < self.window
        count = max(0, min(most, self.window))
        self.position = start + count
        return window if least >= count or not count else self._filled(window, count)

    def _filled(self, window: list[Any], count: int) -> list[Any]:
        ranks = self._ranks
        lender = int(ranks.maximum([ranks.rank if len(window) == count else -1])[0])
        lent = on_host(window, self._engine.tensors) if ranks.rank == lender else []
        lent = ranks.all_gather(lent)[lender]
        if len(window) == count:
            return window
        filled = Borrowed([*window, *lent[len(window) :]])
        filled.own = len(window)
        return filled

    def _take_verdict(self) -> tuple[int, int]:
        """The most and the fewest batches that a rank has, from this window to one beyond it."""
        verdict, self._verdict = self._verdict, None
        if verdict is None:
            return 0, 0
        most, negated_least = map(int, verdict())
        self._all_have_more, self._ended = -negated_least > self.window, most <= self.window
        return most, -negated_least

    def _empty(self) -> ConfigError:
        if self._has_peers:
            return ConfigError("train_data is empty on all ranks. Check its size and filters.")
        if self._epoch == 0:
            return ConfigError("train_data is empty: it gave no batch. Check its size and filters.")
        cause = "It is a one-shot iterator" if is_one_shot(self.data) else "It is empty now"
        return ConfigError(
            f"train_data gave no batch in epoch {self._epoch + 1}. {cause}; pass something that "
            "can be iterated again, such as a list or a loader."
        )

    def state(self) -> dict[str, Any]:
        self._take_verdict()
        ahead, is_over = self._before_ahead, self._ended or (self._is_spent and self._agrees)
        is_within = self._random_at_start is not None and not is_over
        return {
            "epoch": self._epoch,
            "position": self.position,
            "ended": self._ended,
            "spent": self._is_spent and self._agrees,
            "random at start": self._random_at_start if is_within else None,
            "carried": self._carried_at_start if is_within else self._carried.state(),
            "random before looking ahead": ahead and ahead["random"],
            "source": ahead["source"] if ahead else self._source_state(),
            "signature": self.signature(),
            **self._division.state(),
        }

    def signature(self) -> dict[str, Any]:
        return {
            "kind": self._source.kind,
            "number of batches": self._length,
            "accumulate": self.window,
            **self._source.signature(),
        }

    @property
    def may_draw(self) -> bool:
        return self._source.may_draw

    def checksums(self) -> dict[str, str]:
        return self._source.checksums()

    def differences(self, state: dict[str, Any], world_size: int) -> list[str]:
        """How the batches are cut otherwise than in the run that saved `state`. Whether the data
        is the same is for the run's identity to say. All ranks call it."""
        before, now, ranks = state["signature"], self.signature(), self._ranks
        found = [
            f"the data's {fact} was {before[fact]} and is {now[fact]}"
            for fact in _OF_THE_BATCHES
            if fact in now and before.get(fact, now[fact]) != now[fact]
        ]
        moves = self._state_to_move(state, world_size) is not None
        if world_size != ranks.world_size:
            found = [f"the world size was {world_size} and is {ranks.world_size}"]
        if moves and found:
            same = (
                "the same samples make each update"
                if self._division.global_batch
                else "no sample is repeated or missed"
            )
            found[-1] += f" ({same}, but random draws and rounding change)"
        return found

    def obstacle(self, state: dict[str, Any], world_size: int) -> str | None:
        """Why the epoch of `state` cannot be finished with each sample once. All ranks call it."""
        before, now, ranks = state["signature"], self.signature(), self._ranks
        if self._state_to_move(state, world_size) is not None:
            return None
        position = state["position"] + state.get("skip", 0)
        is_within = position not in (0, before["number of batches"]) and not state["ended"]
        facts: dict[str, tuple[Any, Any]] = {"world size": (world_size, ranks.world_size)}
        for fact in ("batch size", "sampler"):
            facts[fact] = before.get(fact), now.get(fact)
        found = [
            f"the {fact} was {old} and is {new}, and this {type(self.data).__name__} cannot be "
            "divided anew, so some of this epoch's samples would be repeated and others missed"
            for fact, (old, new) in facts.items()
            if is_within and old and new and old != new
        ]
        return next((it[0] for it in ranks.all_gather(found) if it), None)

    def _state_to_move(self, state: dict[str, Any], world_size: int) -> dict[str, Any] | None:
        """Rank 0's, if the epoch is to go on with another layout."""
        can_move = self._division.can_move(state, self.signature(), world_size)
        return self._ranks.broadcast(state if can_move else None)

    def load(self, state: dict[str, Any], world_size: int) -> str | None:
        """Go back to `state`, which that many ranks saved. The global RNG state stays.

        Return why the epoch's remaining batches will not be the unbroken run's, if that shows.
        """
        if self.is_at(state):
            return None
        if state["source"] is None and "shuffle seed" in state["signature"]:  # formats 1 and 2
            state = {**state, "source": {"seed": state["signature"]["shuffle seed"]}}
        moved = self._state_to_move(state, world_size)
        state, before = moved or state, state["signature"]
        is_usable = world_size == self._ranks.world_size and before["kind"] == self._source.kind
        source_state = state["source"] if is_usable or moved else None
        if moved and source_state:  # each rank keeps its own draws
            source_state = {**source_state, "augmentation": {}}
        self.begin(state["epoch"])
        self.position, self._ended = state["position"], state["ended"]
        self._is_spent = state.get("spent", False) and is_usable
        # Formats 1 and 2 have counted the shortest rank's batches.
        if (
            self._length
            and before["number of batches"] not in (None, 0, self._shortest)
            and not moved
        ):
            self.position = self.position * self._length // before["number of batches"]
        self._random_at_start = state["random at start"]
        if isinstance(self._source, StreamSource) and (self._epoch or self._ended):
            self._source.start_persistent_workers()
        self._carried_at_start = state.get("carried") if is_usable or moved else None
        self._carried.load(self._carried_at_start)
        if self._random_at_start is None:
            if source_state is not None:
                self._source.load(source_state)
            return None
        wanted = state["random before looking ahead"] or self._random.get()
        with self._random.forked():
            if moved:
                self._random.set(self._random_at_start)
                self.position = self._division.move(state, world_size)
            elif is_usable and before["number of batches"] == self._length:
                self._division.cut = state.get("cut")
            skip = 0 if moved else state.get("skip", 0)
            self._batches, fault = self._reopened(source_state, skip, wanted if is_usable else None)
            self.position += skip
            if state["random before looking ahead"] and not (moved or skip):
                self._random.set(wanted)
                self._look_ahead(self._batches)
        self._batches = self._prefetched(self._batches)
        return fault

    def _reopened(
        self, source_state: Any, skip: int, wanted: dict[str, Any] | None
    ) -> tuple[Iterator[Any], str | None]:
        """The batches from `skip` after the position on, where the RNG state was `wanted`."""
        parts = [vars(it) for it in parts_of(unwrapped(self.data)) if hasattr(it, "__dict__")]
        as_given, tensors = list(map(dict, parts)), self._engine.tensors

        def after(position: int, skip: int, state: Any = source_state) -> Iterator[Any]:
            for attributes, before in zip(parts, as_given, strict=True):  # it may count its passes
                attributes.update(before)
            self._carried.load(self._carried_at_start)
            self._random.set(self._random_at_start or {})
            batches = self._division.reopen(self._epoch, position, state)
            deque(islice(batches, skip), maxlen=0)
            return batches

        batches = after(self.position, 0)
        is_replayed = self._source.random_after_first is not None
        first = self._source.random_after_first or self._random.get()
        deque(islice(batches, skip), maxlen=0)
        shared = wanted and shared_generators(first, self._random.get(), wanted, tensors)
        if self._source.communicates:  # then all ranks must read again, or none
            shared = sorted({name for it in self._ranks.all_gather(shared) for name in it or ()})
        if not (shared and wanted) or is_one_shot(self.data):
            return batches, None
        # Once more, with other draws on the way. Its own generators end up as saved both times.
        settle = partial(self._source.load, source_state) if is_replayed else bool
        settle()
        usual, fault = next_batches(batches, wanted, self._random, tensors), None
        start = 1 if is_replayed else self.position
        batches = after(
            start, 0, {**source_state, "generators": {}} if is_replayed else source_state
        )
        self._random.set(self._random.get() | {name: wanted[name] for name in shared})
        deque(islice(batches, self.position + skip - start), maxlen=0)
        settle()
        if usual != next_batches(batches, wanted, self._random, tensors):
            fault = (
                f"this {type(self.data).__name__} keeps what it has drawn, as a shuffle buffer "
                "does, from a global generator that training draws from too, so some of this "
                "epoch's samples would be repeated and others missed. Give it a generator of its "
                "own, or state_dict and load_state_dict"
            )
        return after(self.position, skip), fault

    def is_at(self, state: dict[str, Any]) -> bool:
        """Whether a one-shot iterator, which cannot go back, is already at `state`."""
        position = state["position"] + state.get("skip", 0)
        here = (self._epoch, self.position) == (state["epoch"], position)
        return here and self._batches is not None and is_one_shot(self.data)

    def close(self) -> None:
        """Let go of the loader's workers. A one-shot iterator is kept for the next `fit`."""
        self._carried.state()  # a later fit must know what this epoch has changed
        if is_one_shot(self.data):
            self.prefetch(0)
        else:
            self._stop_prefetching()
            self._batches, self._ahead = None, []
            self._source.close()
