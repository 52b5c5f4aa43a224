"""The data of a call of `fit`, and the position in it."""

from contextlib import suppress
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Engine, Source
from hookcore._data.feed import Feed
from hookcore._data.sources import is_one_shot, source_for, unwrapped

TRAIN, VAL = "train data", "val data"


class RunData:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.train: Any = None
        self.val: Any = None
        self.feed: Feed | None = None
        self.val_source: Source | None = None
        self.positions: dict[str, Any] = {}
        """Where `go_back` goes: what a checkpoint holds, or where the last call ended."""

    def take(self, train: Any, val: Any, max_epochs: int | None) -> None:
        for what, data in {"train_data": train, "val_data": val}.items():
            if is_one_shot(data) and (max_epochs or 1) > 1:
                raise ConfigError(
                    f"{what} is a one-shot iterator ({type(data).__name__}), which would be empty "
                    f"after the first of {max_epochs} epochs. Pass something that can be "
                    "iterated again, such as a list or a loader."
                )
        self.train, self.val, self.val_source = unwrapped(train), unwrapped(val), None

    def read_training_data(self, data: Any, window: int) -> Feed:
        # A one-shot iterator keeps its feed, which may hold a batch that was read ahead.
        if self.feed is None or self.feed.data is not data or not is_one_shot(data):
            self.feed = Feed(data, window, self._engine)
        return self.feed

    def read_val_data(self, data: Any) -> Source:
        source = self.val_source = source_for(data, "val_data", self._engine, training=False)
        self.refuse_empty_val_data(source.length() == 0 and source.exact)
        return source

    def refuse_empty_val_data(self, is_empty_here: bool) -> None:
        if all(self._engine.ranks.all_gather(is_empty_here)):
            raise ConfigError("val_data is empty. Pass data with at least one batch, or None.")

    def position(self, which: str) -> Any:
        if which == TRAIN:
            return self.feed and self.feed.state()
        return self.val_source and self.val_source.state_between_passes()

    def aim_at(self, which: str, position: Any) -> None:
        self.positions[which] = position

    def differences(self) -> list[str]:
        saved = self.positions.get(TRAIN)
        return self.feed.differences(saved) if self.feed and saved else []

    def go_back(self, epoch: int, *, same_ranks: bool) -> None:
        if self.feed is not None and self.positions.get(TRAIN):
            self.feed.load(self.positions[TRAIN], same_ranks=same_ranks)
        elif self.feed is not None:
            self.feed.begin(epoch)
        if self.val_source is not None and self.positions.get(VAL) and same_ranks:
            self.val_source.load(self.positions[VAL])

    def close(self) -> None:
        self.positions = {}
        with suppress(Exception):  # a loader that has just failed may have no state to give
            self.positions = {it: self.position(it) for it in (TRAIN, VAL)}
        for holder in (self.feed, self.val_source):
            if holder is not None:
                holder.close()
