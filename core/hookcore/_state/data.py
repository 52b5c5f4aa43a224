"""The data of a call of `fit`, and the position in it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols import Engine, Source
from hookcore._data.feed import Feed
from hookcore._data.marks import Marks
from hookcore._data.sources import is_one_shot, source_for, unwrapped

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


def _checksum(signature: Mapping[str, Any]) -> tuple[str, int] | None:
    known = [it for it in signature.items() if it[0].startswith("checksum") and it[1] is not None]
    return known[0] if known else None


class RunData:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.train: Any = None
        self.val: Any = None
        self.feed: Feed | None = None
        self.had_val_data = False
        self.max_val_batches: int | None = None
        self.marks: Marks | None = None
        self.val_sources: dict[str, Source] = {}
        self._saved_checksums: dict[str, Any] = {}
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
        self.train, self.val, self.val_sources = unwrapped(train), unwrapped(val), {}
        self._saved_checksums = {}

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

    def has_checksum(self) -> bool:
        return self.feed is None or _checksum(self.feed.signature()) is not None

    def val_checksums(self) -> dict[str, Any]:
        return {name: _checksum(it.signature()) for name, it in self.val_sources.items()}

    def note_val_checksums(self, saved: dict[str, Any]) -> None:
        self._saved_checksums, self.had_val_data = saved, bool(saved)

    def compare_max_val_batches(self, saved: int | None) -> list[str]:
        now = self.max_val_batches
        text = f"max_batches was {saved} and is {now}, so the best scores no longer compare"
        return [text] * (saved != now)

    def aim_at(self, which: str, position: Any) -> None:
        self.positions[which] = position

    def differences(self, world_size: int) -> list[str]:
        saved = self.positions.get(TRAIN)
        before, self._saved_checksums = self._saved_checksums, {}
        now = self._engine.ranks.world_size
        found = [f"the world size was {world_size} and is {now}"] * (world_size != now)
        if self.feed and saved:
            found = self.feed.differences(saved, world_size)
        return found + [
            f"the validation data ({name}) is other data, so its best scores no longer compare"
            for name, own in self.val_checksums().items()
            if own and before.get(name) and before[name][0] == own[0] and before[name] != own
            if world_size == now
        ]

    def go_back(self, epoch: int, world_size: int) -> None:
        same_ranks = world_size == self._engine.ranks.world_size
        if self.marks is not None:
            self.marks.forget()
        if self.feed is not None and self.positions.get(TRAIN):
            self.feed.load(self.positions[TRAIN], world_size)
        elif self.feed is not None:
            self.feed.begin(epoch)
        saved = self.positions.get(VAL) if same_ranks else None
        for name, state in (saved.get(_SETS, {"val": saved}) if saved else {}).items():
            if state and name in self.val_sources:
                self.val_sources[name].load(state)

    def close(self) -> None:
        self.positions, self.marks = {}, None
        with suppress(Exception):  # a loader that has just failed may have no state to give
            self.positions = {it: self.position(it) for it in (TRAIN, VAL)}
        for holder in (self.feed, *self.val_sources.values()):
            if holder is not None:
                holder.close()
