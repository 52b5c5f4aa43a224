"""The data of a call of `fit`, and the position in it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols import Engine, Source
from hookcore._data.feed import Feed
from hookcore._data.marks import Marks
from hookcore._data.sources import Unread, is_one_shot, source_for, unwrapped

TRAIN, VAL = "train data", "val data"
_SETS = "several sets"


def sets_in(val_data: Any) -> dict[str, Any]:
    """The validation sets by name."""
    if not isinstance(val_data, Mapping):
        return {} if val_data is None else {"val": val_data}
    if not val_data or not all(isinstance(it, str) and it not in ("", "train") for it in val_data):
        raise ConfigError(
            f'A dict of validation sets needs names other than "train", not {list(val_data)}.'
        )
    return dict(val_data)


class RunData:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.train: Any = None
        self.val: Any = None
        self.feed: Feed | None = None
        self._earlier: tuple[Feed | None, dict[str, Any], dict[str, Source]] = None, {}, {}
        """The feed, and the validation sets and their sources, of the call before this one."""
        self.max_val_batches: int | None = None
        self.marks: Marks | None = None
        self.val_sources: dict[str, Source] = {}
        self.positions: dict[str, Any] = {}
        """Where `go_back` goes: what a checkpoint holds, or where the last call ended."""

    def take(self, train: Any, val: Any, max_epochs: int | None) -> None:
        for what, data in [
            ("train_data", train),
            *(("val_data", it) for it in sets_in(val).values()),
        ]:
            if is_one_shot(data) and (max_epochs or 1) > 1:
                raise ConfigError(
                    f"{what} is a one-shot iterator ({type(data).__name__}), which would be empty "
                    f"after the first of {max_epochs} epochs. Pass something that can be "
                    "iterated again, such as a list or a loader."
                )
        self._earlier = self.feed, sets_in(self.val), self.val_sources
        self.train, self.val, self.val_sources = unwrapped(train), unwrapped(val), {}

    def read_training_data(self, data: Any, options: UpdateOptions) -> Feed:
        # A one-shot iterator keeps its feed, which may hold a batch that was read ahead.
        if self.feed is None or self.feed.data is not data or not is_one_shot(data):
            self.feed = Feed(data, options.accumulate, self._engine, options.global_batch)
        return self.feed

    def read_val_data(self, data: Any) -> dict[str, Source]:
        for name, own in sets_in(data).items():
            what = f"val_data[{name!r}]" if isinstance(data, Mapping) else "val_data"
            source = self.val_sources[name] = source_for(own, what, self._engine, training=False)
            self.refuse_empty_val_data(source.length() == 0 and source.exact)
        return self.val_sources

    def refuse_empty_val_data(self, is_empty_here: bool) -> None:
        if all(self._engine.ranks.all_gather(is_empty_here)):
            raise ConfigError("val_data is empty. Pass data with at least one batch, or None.")

    def position(self, which: str) -> Any:
        if which == TRAIN:
            return self.feed and self.feed.state()
        states = {name: it.state_between_passes() for name, it in self.val_sources.items()}
        return {_SETS: states} if states.keys() - {"val"} else states.get("val")

    def val_sets(self) -> Mapping[str, Source | Unread]:
        return self.val_sources or {
            k: Unread(it, self._engine) for k, it in sets_in(self.val).items()
        }

    def exchanged(self, *, of_training: bool) -> tuple[bool, list[str]]:
        """Whether this call has other training data than the one before, and which other sets."""
        feed, sets, sources = self._earlier
        now = sets_in(self.val)
        names = [
            name
            for name, source in self.val_sources.items()
            if name in sources and sets[name] is not now[name]
            if sources[name].checksums() != source.checksums()
        ]
        is_other = False
        if of_training and feed and self.feed and feed.data is not self.feed.data:
            is_other = feed.checksums() != self.feed.checksums() or not feed.checksums()
        everyone = self._engine.data_ranks.all_gather((is_other, names))
        return any(it for it, _ in everyone), sorted({name for _, it in everyone for name in it})

    def aim_at(self, which: str, position: Any) -> None:
        self.positions[which] = position

    def differences(self, world_size: int) -> list[str]:
        if self.feed and (saved := self.positions.get(TRAIN)):
            return self.feed.differences(saved, world_size)
        now = self._engine.data_ranks.world_size
        return [f"the world size was {world_size} and is {now}"] * (world_size != now)

    def go_back(self, epoch: int, world_size: int) -> str | None:
        """Return why the epoch's remaining batches will be wrong, if that shows on any rank."""
        ranks, fault = self._engine.data_ranks, None
        if self.marks is not None:
            self.marks.forget()
        if self.feed is not None and self.positions.get(TRAIN):
            fault = self.feed.load(self.positions[TRAIN], world_size)
        elif self.feed is not None:
            self.feed.begin(epoch)
        saved = self.positions.get(VAL) if world_size == ranks.world_size else None
        for name, state in (saved.get(_SETS, {"val": saved}) if saved else {}).items():
            if state and name in self.val_sources:
                self.val_sources[name].load(state)
        return next(filter(None, self._engine.ranks.all_gather(fault)), None)

    def close(self) -> None:
        self.positions, self.marks = {}, None
        with suppress(Exception):  # a loader that has just failed may have no state to give
            self.positions = {it: self.position(it) for it in (TRAIN, VAL)}
        for holder in (self.feed, *self.val_sources.values()):
            if holder is not None:
                holder.close()
