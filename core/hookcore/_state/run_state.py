"""All the owners of one trainer, and which of their state is saved."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hookcore._contracts.contents import WEIGHTS
from hookcore._contracts.options import CheckpointPolicy
from hookcore._contracts.protocols import Engine
from hookcore._data.random_state import RandomState, derive_seed
from hookcore._state.data import TRAIN, VAL, RunData
from hookcore._state.metrics import MetricRecorder
from hookcore._state.optimizers import Optimizers
from hookcore._state.phase import Phase
from hookcore._state.progress import Progress
from hookcore._state.registry import Group, Part, Registry
from hookcore._state.requests import Requests
from hookcore._state.weights import ModelWeights


class RunState:
    def __init__(self, engine: Engine, seed: int | None) -> None:
        self.engine, self.seed = engine, seed
        self.progress, self.requests, self.phase = Progress(), Requests(), Phase()
        self.optimizers, self.weights = Optimizers(), ModelWeights(engine)
        self.metrics, self.data = MetricRecorder(engine.tensors), RunData(engine)
        self.random = RandomState(engine.random)
        self.checkpoint_policy = CheckpointPolicy()
        self.registered: dict[str, Part] = {}
        """What `register_state` has been given."""

    def registry(self, hooks: Callable[[], Mapping[str, Part]], names: Collection[str]) -> Registry:
        """What is saved, given the hooks that have state and the names of all."""
        registry, optimizers, model = Registry(), self.optimizers, self.engine.weights
        registry.check(WEIGHTS, self.weights.check_state)
        registry.check("optimizers", optimizers.check_state)
        # Before the weights: some optimizers find a misfit only when they make their state.
        registry.add("optimizers", _part(optimizers))
        registry.add(WEIGHTS, _part(self.weights))
        registry.add("model", Part(model.extra_state, model.load_extra_state))
        registry.add("progress", _part(self.progress))
        registry.add("metrics", _part(self.metrics, per_rank=True))
        registry.add("hooks", Group(hooks, "hook", "the state of hook {}"))
        label = "the state registered as {!r}"
        registry.add("registered", Group(self.registered.copy, "registered state", label))
        load_rates = partial(optimizers.load_rates, owners=names)
        registry.add("rates", Part(optimizers.rates_state, load_rates))
        for which in (TRAIN, VAL):
            aim = partial(self.data.aim_at, which)
            registry.add(which, Part(partial(self.data.position, which), aim, per_rank=True))
        registry.add("random", Part(self.random.get, self.random.set, per_rank=True))
        return registry

    def seed_random_state(self) -> None:
        if self.seed is not None:
            rank = self.engine.ranks.rank
            self.random.seed(derive_seed(self.seed, rank) if rank else self.seed)

    def log(self, values: Mapping[str, Any]) -> None:
        when = "epoch" if self.phase.is_epoch_ending else "train"
        self.metrics.log(values, "val" if self.phase.mode == "val" else when)

    def is_epoch_exhausted(self) -> bool:
        if self.data.feed is None:
            return self.progress.inner_iter + 1 == self.progress.iters_per_epoch
        return self.data.feed.exhausted()


def _part(owner: Any, *, per_rank: bool = False) -> Part:
    return Part(owner.state_dict, owner.load_state_dict, per_rank)
