"""A training loader whose position, with the random state, is in Lightning's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hookcore import CheckpointError, ConfigError
from hookcore._data.feed import Feed
from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState
from hookcore._data.sources import unwrapped
from hookcore.backends.torch.lightning import _private as private
from hookcore.checks import warn
from hookcore.engine import Engine


class DataPosition:
    """For `register_state`. It belongs to one call of `fit`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._random = engine, RandomState(engine.random)
        self.feed: Feed | None = None
        self.epoch: int | None = None
        """The epoch that `feed` is in."""
        self.was_restored = False

    def reset(self) -> None:
        if self.feed is not None:
            self.feed.close()
        self.feed, self.epoch, self.was_restored = None, None, False

    def read_from(self, data: Any) -> Feed:
        if self.feed is not None and self.feed.data is data:
            return self.feed
        if self.feed is not None and self.epoch is None:
            raise ConfigError("Only one training loader can be wrapped. Give it all the data.")
        self.reset()
        self.feed = Feed(data, 1, self._engine)
        return self.feed

    def begin(self, epoch: int) -> None:
        if self.feed is not None and epoch != self.epoch:
            self.feed.begin(epoch)
            self._tell_samplers(self.feed, epoch)

    def _tell_samplers(self, feed: Feed, epoch: int) -> None:
        self.epoch = epoch
        for part in parts_of(feed.data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any] | None:
        if self.feed is None:
            return None
        world_size = self._engine.data_ranks.world_size
        return {"feed": self.feed.state(), "random": self._random.get(), "ranks": world_size}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None or self.feed is None:
            if state is not None or self.feed is not None:
                warn(
                    "Only one of the saved run and this one has a wrapped loader, so the data "
                    "and the RNG state will differ from an uninterrupted run's."
                )
            return
        if obstacle := self.feed.obstacle(state["feed"], state["ranks"]):
            warn(f"Lightning reads this epoch's data from its start, as it does alone: {obstacle}.")
            return
        if differences := self.feed.differences(state["feed"], state["ranks"]):
            warn(
                f"The resumed run will differ from an uninterrupted one: {'; '.join(differences)}."
            )
        self._tell_samplers(self.feed, state["feed"]["epoch"])
        self._random.set(state["random"])
        if fault := self.feed.load(state["feed"], state["ranks"]):
            raise CheckpointError(f"The run cannot resume from this checkpoint: {fault}.")
        self.was_restored = True


class WrappedLoader:
    """What `HookCallback.wrap` returns. `source()` gives Lightning's trainer and
    the `DataPosition`, which exist only once `fit` has begun. To any reader but Lightning's
    loop it is the plain loader, so a look at the data takes no batch from training."""

    def __init__(self, loader: Any, source: Any, is_tuning: Any) -> None:
        try:
            len(unwrapped(loader))
        except TypeError:
            raise ConfigError(
                "wrap needs a loader with a length: Lightning reads ahead in any other. For a "
                "stream, use torchdata's StatefulDataLoader, whose state Lightning saves itself."
            ) from None
        self.loader, self._source, self._is_tuning = loader, source, is_tuning
        self._in_order: Any = None

    def _data_for(self, native: Any) -> Any:
        if not native.overfit_batches:
            return self.loader
        if self._in_order is None:
            self._in_order = private.in_order(native, self.loader)
        return self._in_order

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def batch_size(self) -> Any:
        return self.loader.batch_size

    def __len__(self) -> int:
        if (source := self._source()) is not None:
            position, data = source[1], self._data_for(source[0])
            if (position.feed and position.feed.data is data) or private.is_being_measured():
                return position.read_from(data).iters_per_epoch or 0
        return len(unwrapped(self.loader))

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning asks for an iterator before the hooks' state is restored.
        if self._is_tuning() or not private.is_being_fetched():
            yield from unwrapped(self.loader)
            return
        if (source := self._source()) is None or not source[0].training:
            raise ConfigError(
                "A wrapped loader is the training data of a Trainer that has this HookCallback. "
                "For anything else, pass the loader itself."
            )
        native, position = source
        feed = position.read_from(self._data_for(native))
        position.begin(native.current_epoch)
        while window := feed.fetch():
            yield window[0]

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that it resumes. The state itself travels with the hooks'."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None
