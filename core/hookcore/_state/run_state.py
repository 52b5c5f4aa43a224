"""All the owners of one trainer, and which of their state is saved."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from hookcore._contracts.config import Config
from hookcore._contracts.contents import EVALUATION_WEIGHTS, LEFT_OUT, OWN_WEIGHTS, WEIGHTS
from hookcore._contracts.errors import UnsupportedError
from hookcore._contracts.host import Concern, Host
from hookcore._contracts.options import CheckpointPolicy
from hookcore._contracts.protocols import Engine
from hookcore._data.random_state import RandomState, derive_seed
from hookcore._state.data import TRAIN, VAL, RunData
from hookcore._state.hosting import Hosting
from hookcore._state.identity import IDENTITY, Identity
from hookcore._state.layers import floats_of, set_floats
from hookcore._state.metrics import MetricRecorder
from hookcore._state.optimizers import MAIN, Optimizers
from hookcore._state.own_generators import OWN_GENERATORS, OwnGenerators
from hookcore._state.pace import Pace
from hookcore._state.part_sizes import PartSizes
from hookcore._state.phase import Phase
from hookcore._state.progress import Progress
from hookcore._state.rates import Rates
from hookcore._state.registry import Group, Part, Registry
from hookcore._state.requests import Requests
from hookcore._state.steered import Steered
from hookcore._state.values import Values
from hookcore._state.weights import ModelWeights


class RunState:
    def __init__(
        self,
        engine: Engine,
        seed: int | None,
        config: Config | None,
        *,
        local_sgd: bool = False,
        host: Host | None = None,
    ) -> None:
        if local_sgd and engine.shares_weights and engine.ranks.world_size > 1:
            raise UnsupportedError(
                f"On {engine.name} all processes have one set of weights, so there is no local SGD."
            )
        self.engine, self.seed, self.config, self._local_sgd = engine, seed, config, local_sgd
        self.progress, self.requests, self.phase = Progress(), Requests(), Phase()
        self.hosting = Hosting(host)
        are_the_hosts = bool(self.hosting.owns & {Concern.SCHEDULE, Concern.CHECKPOINTS})
        self.optimizers = Optimizers(lambda: self.progress.step, are_the_hosts=are_the_hosts)
        self.part_sizes = PartSizes(engine, self.optimizers)
        self.secrets: frozenset[str] = frozenset()
        """What has been masked in the config. It is never saved."""
        self.pace = Pace(engine.ranks, self.optimizers.steps)
        self.weights = ModelWeights(engine, may_drift=local_sgd)
        self.metrics, self.data = MetricRecorder(engine.tensors, self._has_weight), RunData(engine)
        self.identity = Identity(engine, self.data, self.optimizers, config, seed)
        self.random = RandomState(engine.random)
        self.own_generators = OwnGenerators(engine, self.data)
        self.checkpoint_policy = CheckpointPolicy()
        self.join_write: Callable[[], object] = bool
        """Waits for this rank's part of the checkpoint that is being written."""
        self.registered: dict[str, Part] = {}
        """What `register_state` has been given."""
        self.values = values = Values(engine)
        model, optimizers = engine.weights, self.optimizers
        self.steered = {
            "settings": Steered(None, optimizers.settings, optimizers.set_settings),
            "modes": Steered("training mode in {!r}", self._modes, model.set_modes),
            "trainable": Steered("trainable for {}", model.trainable, model.set_trainable),
            "values": Steered("the value {!r}", values.view.copy, values.update),  # type: ignore[attr-defined]
        }
        self.layer_floats = Steered(None, partial(floats_of, model), partial(set_floats, model))
        """Its call begins after `before_run`, where a hook applies the script's options."""

    def _modes(self) -> Mapping[str, bool]:
        held = self.hosting.training_modes
        return self.engine.weights.modes() if held is None else held

    def _has_weight(self) -> bool:
        """Whether the loss whose samples are counted returns a "weight"."""
        step = self.optimizers.steps.get(MAIN)
        return self.phase.has_own_weight or (step is not None and step.has_weight())

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds a call of `fit`."""
        owners: list[Steered | Rates] = [*self.steered.values(), *self.optimizers.rates.values()]
        with ExitStack() as entered:
            if Concern.MODES not in self.hosting.owns:
                entered.enter_context(self.engine.weights.training())
            entered.callback(self.identity.end_call)
            entered.callback(self.layer_floats.end_call)
            for owner in owners:
                owner.begin_call()
                entered.callback(owner.end_call)
            for rates in self.optimizers.rates.values():
                entered.enter_context(rates.active(not rates.only_in_step))
            yield

    def registry(self, hooks: Callable[[], Mapping[str, Part]], names: Collection[str]) -> Registry:
        """What is saved, given the hooks that have state and the names of all."""
        registry, optimizers, model = Registry(), self.optimizers, self.engine.weights
        registry.check(LEFT_OUT, self.weights.left_out.check_state)
        registry.check(WEIGHTS, self.weights.check_state)
        registry.check("optimizers", optimizers.check_state)
        # Before the weights: some optimizers find a misfit only when they make their state.
        registry.add("optimizers", _part(optimizers, per_rank=self._local_sgd))
        # Before the model's own state, which may hold some of them, such as a quantizer's scale.
        registry.add("layer floats", _part(self.layer_floats))
        registry.add(LEFT_OUT, _part(self.weights.left_out))
        registry.add(WEIGHTS, _part(self.weights))
        if self._local_sgd:
            registry.add(OWN_WEIGHTS, Part(self.weights.state_dict, model.load, per_rank=True))
        registry.add("model", Part(model.extra_state, model.load_extra_state))
        registry.add("reshaped", Part(self.weights.reshaped, _ignore))
        registry.add(EVALUATION_WEIGHTS, Part(self.evaluation_weights, _ignore))
        for name, steered in self.steered.items():
            registry.add(name, _part(steered))
        registry.add(IDENTITY, Part(self.identity.state_dict, _ignore))
        registry.add("progress", _part(self.progress))
        registry.add("metrics", _part(self.metrics, per_rank=True))
        registry.add("micro batch", _part(self.part_sizes, per_rank=True))
        registry.add("hooks", Group(hooks, "hook", "the state of hook {}"))
        label = "the state registered as {!r}"
        registry.add("registered", Group(self.registered.copy, "registered state", label))
        load_rates = partial(optimizers.load_rates, owners=names)
        registry.add("rates", Part(optimizers.rates_state, load_rates))
        for which in (TRAIN, VAL):
            aim = partial(self.data.aim_at, which)
            registry.add(which, Part(partial(self.data.position, which), aim, per_rank=True))
        registry.add("random", Part(self.random.get, self.random.set, per_rank=True))
        registry.add(OWN_GENERATORS, _part(self.own_generators, per_rank=True))
        return registry

    def hold_back(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Take out of `parts` what fits only once hooks have remade the model's parameters."""
        self.weights.expect(parts.get(LEFT_OUT, ()), ())
        if "reshaped" not in parts:
            return {}
        if not (odd := self.weights.conform(parts[WEIGHTS], parts["reshaped"])):
            return {}
        self.weights.expect(parts[LEFT_OUT], odd)
        self.weights.load_fitting(parts[WEIGHTS])
        names = (
            WEIGHTS,
            LEFT_OUT,
            "optimizers",
            "model",
            "settings",
            "modes",
            "trainable",
            "rates",
        )
        return {name: parts.pop(name) for name in names}

    def evaluation_weights(self) -> dict[str, Any]:
        """Where a schedule-free optimizer's are not in the model already."""
        steps = () if self.weights.is_lent else self.optimizers.steps.values()
        return {name: it for step in steps for name, it in step.evaluation_weights().items()}

    @contextmanager
    def apart_from_training(self) -> Iterator[None]:
        """Inside, the model has the weights to evaluate, and hooks may lend it others."""
        weights = self.evaluation_weights()
        with self.weights.for_one_pass():
            if weights:
                self.weights.stand_in(weights, [])
            yield

    def seed_random_state(self, *, by_rank: bool = True) -> None:
        if self.seed is not None:
            rank = self.engine.data_ranks.rank * by_rank
            self.random.seed(derive_seed(self.seed, rank) if rank else self.seed)
        elif shared := self.engine.shared_samples:  # such ranks must draw the same masks
            self.random.set(shared.all_gather(self.random.get())[shared.rank])

    def log(self, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
        when = "epoch" if self.phase.is_epoch_ending else "train"
        kept = self.metrics.log(values, "val" if self.phase.mode == "val" else when)
        if self.phase.mode == "val" and self.phase.passes:
            self.phase.logged += kept
        return kept

    def is_epoch_exhausted(self) -> bool:
        if self.data.feed is None:
            is_at_length = self.progress.inner_iter + 1 == self.progress.iters_per_epoch
            return is_at_length or self.phase.is_epochs_last
        return self.data.feed.exhausted()


def _part(owner: Any, *, per_rank: bool = False) -> Part:
    return Part(owner.state_dict, owner.load_state_dict, per_rank)


def _ignore(state: Any) -> None:
    """For a part that is read before the others, or by other readers than a resume."""
