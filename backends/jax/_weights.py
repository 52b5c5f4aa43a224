"""The model's arrays, which the step donates, and the model that user code sees."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hookcore import ConfigError
from hookcore.backends.jax._model import modes as _modes
from hookcore.backends.jax._model.average import JaxAverage
from hookcore.backends.jax._model.layers import layers_of
from hookcore.backends.jax._model.stand_in import Emptied, StandIn
from hookcore.backends.jax._model.structure import (
    STATE,
    Structure,
    is_equinox,
    is_key,
    put_buffer,
    split,
)
from hookcore.backends.jax._optax.selection import Selection
from hookcore.backends.jax._sharding.placement import Placement
from hookcore.backends.jax._sharding.unread import as_array, in_groups
from hookcore.checks import abridge
from hookcore.engine import Average, Weights


@jax.jit
def copy_all(leaves: list[Any]) -> list[Any]:
    return [jnp.copy(leaf) for leaf in leaves]


class JaxWeights(Weights):
    """While `is_lent`, the user's model holds the truth; otherwise `leaves` does.

    Lending costs a walk over the model and, before the next update, one copy of the arrays that
    updates donate, which keeps whatever user code has held on to valid. An iteration in which
    nobody reads `trainer.model` costs neither.
    """

    def __init__(self, model: Any, state: Any, placement: Placement) -> None:
        self._model, self._state, self._placement = model, state, placement
        self.structure, leaves = split(model, state)
        self._structures: dict[Hashable, Structure] = {self.structure.identity: self.structure}
        self.leaves = [placement.own(leaf) for leaf in placement.agreed(leaves)]
        self.revision = 0
        """Goes up when a step must look again at what it trains."""
        self.edits = 0
        """Goes up when anything but an update changes an array."""
        self.is_lent = self.is_evaluating = False
        self._local: list[Any] | None = None
        self._selections: list[Selection] = []
        self._frozen = set(self.structure.model.settings)
        self._moved: set[str] | None = None
        self._averages: weakref.WeakSet[JaxAverage] = weakref.WeakSet()
        self.emptied: Emptied | None = None
        """The user's module while it is not lent. They may still hold it, and write to it."""
        self.count_steps: Callable[[], int] = int
        self._own_update_at: int | None = None
        """The step at which the user's code began an update, while its edits are not all in."""
        self._spare: dict[str, Any] = {}
        """Copies of the frozen parameters, since that code may donate them."""
        self.get_model()

    # Lending

    def get_model(self) -> Any:
        if self._own_update_at is not None:
            self._guard_frozen()
        return self._lend()

    def _lend(self) -> Any:
        if not self.is_lent:
            if self.emptied is not None and self.emptied.is_edited():
                self.emptied.refill(self.leaves)
            else:
                self._model = self.structure.write(self._model, self.leaves)
            self.emptied = None
            self._state = self.structure.state_of(self.leaves)
            self._lent, self.is_lent = list(self.leaves), True
        self._may_have_changed = True
        return self._model

    def set_model(self, model: Any) -> None:
        self.get_model()
        self._replace(model, self._state)

    def get_state(self) -> Any:
        self.get_model()
        # Equinox spoils a state that a layer has been given.
        return jax.tree.map(lambda it: it, self._state) if is_equinox(self._state) else self._state

    def set_state(self, state: Any) -> None:
        self._replace(self.get_model(), state)

    def _replace(self, model: Any, state: Any) -> None:
        before = self._model, self._state
        self._model, self._state = model, state
        try:
            self.refresh()
        except ConfigError:
            self._model, self._state = before
            raise

    def latest_leaves(self) -> list[Any]:
        return self.leaves

    def refresh(self) -> None:
        """Take in what user code has done to the model."""
        if self.emptied is not None and self.emptied.is_edited():
            self._lend()
        if not self.is_lent:
            return
        structure, leaves = split(self._model, self._state)
        structure = self._structures.setdefault(structure.identity, structure)
        if structure.names != self.structure.names:
            _check_succession(self.structure, structure)
        lent = dict(zip(self.structure.names, self._lent, strict=True))
        own = dict(zip(self.structure.names, self.leaves, strict=True))
        new = {
            name: self._placement.own(leaf, _if_same_shape(own.get(name), leaf))
            for name, leaf in zip(structure.names, leaves, strict=True)
            if leaf is not lent.get(name)
        }
        undone = self._undone(new)
        if moved := new.keys() - undone.keys():
            self.edits += 1
            self.before_moving(moved & self.parameter_names())
        if structure is not self.structure or new:
            self.structure, self.revision, now = structure, self.revision + 1, own | new | undone
            self.leaves = [now[name] for name in structure.names]
        self._lent, self._may_have_changed = leaves, False
        if undone:
            self._lend_again()

    def reclaim(self) -> None:
        """Make `leaves` safe to donate, but for the frozen parameters, which never are."""
        flags, names = self.trainable(), self.structure.names
        places = [at for at, name in enumerate(names) if flags.get(name, True)]
        self.leaves = list(self.leaves)
        for at, copy in zip(places, copy_all([self.leaves[at] for at in places]), strict=True):
            self.leaves[at] = copy
        self.is_lent, self._lent = False, []
        self._state = None
        if isinstance(self._model, nnx.Pytree):
            stand_in = partial(StandIn, self._read, self.load)
            self.emptied = Emptied(self._model, self.structure, stand_in)
        else:
            self._model = self.structure.write(self._model, [None] * len(names))

    def has_news(self, revision: int | None) -> bool:
        """Whether a step that has seen `revision` must take the model back, or look again."""
        emptied = self.emptied
        if emptied is not None and emptied.is_edited():
            self._lend()
        return self.is_lent or self.revision != revision

    def _read(self, name: str) -> Any:
        return self.leaves[self.structure.index[name]]

    def for_forward_pass(self) -> list[Any]:
        if self._may_have_changed:
            self.refresh()
        return self.leaves if self._local is None else self._local

    # Tensors

    def _named(self, indices: Any) -> dict[str, Any]:
        return {self.structure.names[at]: self.leaves[at] for at in indices}

    def tensors(self) -> dict[str, Any]:
        self.refresh()
        named = dict(zip(self.structure.names, self.leaves, strict=True))
        for at in self.structure.random:
            del named[self.structure.names[at]]
        return named

    def parameter_names(self) -> set[str]:
        return set(self._named(self.structure.parameters))

    def digester(self, tensors: Any) -> tuple[list[str], Callable[[], Any]]:
        self.refresh()
        names = list(self._named(self.structure.parameters))

        structure, places = self.structure, [self.structure.index[it] for it in names]

        def digests() -> Any:
            nonlocal structure, places
            if self.is_lent:
                self.refresh()
            if self.structure is not structure:
                structure = self.structure
                places = [structure.index[it] for it in names if it in structure.index]
            return tensors.weight_digests(list(map(self.leaves.__getitem__, places)))

        return names, digests

    def load(self, values: Mapping[str, Any]) -> None:
        if self._own_update_at is not None:
            self._guard_frozen()
            values = {**values, **self._undone(values)}
        self.refresh()
        self.leaves, self.edits = list(self.leaves), self.edits + 1
        names = enumerate(self.structure.names)
        for group in in_groups({at: values[name] for at, name in names if name in values}):
            for at in list(group):
                self.leaves[at] = self._placement.own(group.pop(at), self.leaves[at])
            self._lend_again()

    def _lend_again(self) -> None:
        if self.is_lent:
            self.is_lent = False
            self._lend()

    def replace_buffer(self, name: str, value: Any) -> None:
        model, value = self.get_model(), as_array(value)
        self.refresh()
        if value is not None and name in self.structure.index:
            self.leaves[self.structure.index[name]] = self._placement.own(value)
            self._lend_again()
        elif self._state is not None and name.startswith(f"{STATE}."):
            put_buffer(self._state, name.removeprefix(f"{STATE}."), value)
        else:
            put_buffer(model, name, value)

    def extra_state(self) -> dict[str, Any]:
        self.refresh()
        return self._named(self.structure.random)

    def load_extra_state(self, state: dict[str, Any]) -> None:
        self.load(state)

    # What is trained

    def add_optimizer(self, selection: Selection) -> None:
        self.get_model()  # what was frozen may now be donated
        self._selections.append(selection)

    def aliases(self) -> dict[str, str]:
        return self.structure.model.aliases

    def trainable(self) -> dict[str, bool]:
        self.refresh()
        names = list(self._named(self.structure.parameters))
        groups = [group for it in self._selections for group in it.of(self.structure, self.leaves)]
        moving = set().union(*groups or [names]) - self._frozen
        flags = {name: name in moving for name in names}
        return flags | {name: flags[own] for name, own in self.aliases().items()}

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        self.refresh()
        names = flags.keys() & self.parameter_names()
        frozen = (self._frozen - names) | {name for name in names if not flags[name]}
        if frozen != self._frozen:
            self.get_model()  # user code may hold the arrays that are now to be donated
            self._frozen, self.revision = frozen, self.revision + 1

    def watch_updates(self) -> None:
        self.refresh()
        self._moved, self.revision = self._moved or set(), self.revision + 1

    def before_moving(self, names: Collection[str]) -> None:
        if self._moved is not None:
            self._moved.update(names)
        for average in self._averages:
            average.start(self._named(map(self.structure.index.__getitem__, names)))

    def before_own_update(self) -> None:
        self._end_own_update()
        if self._frozen.difference(self.structure.model.settings):
            self.refresh()
            self._own_update_at = self.count_steps()

    def _end_own_update(self) -> None:
        if self._own_update_at is not None:
            self.refresh()
            self._own_update_at, self._spare = None, {}

    def _guard_frozen(self) -> None:
        """Before user code gets at the arrays. After the update, a hook's edits stand."""
        if self._own_update_at != self.count_steps():
            self._end_own_update()
        elif names := [it for it in self._guarded(self.structure.index) if it not in self._spare]:
            arrays = [self.leaves[self.structure.index[it]] for it in names]
            self._spare |= zip(names, copy_all(arrays), strict=True)

    def _guarded(self, names: Collection[str]) -> list[str]:
        frozen = self._frozen.difference(self.structure.model.settings)
        return [it for it in self.structure.names if it in frozen and it in names]

    def _undone(self, new: Mapping[str, Any]) -> dict[str, Any]:
        """The earlier values of the frozen parameters that the user's own update has written."""
        names = () if self._own_update_at is None else self._guarded(new)
        old = {it: self._spare.pop(it, self.leaves[self.structure.index[it]]) for it in names}
        return {name: it for name, it in old.items() if it.shape == new[name].shape}

    def updated(self) -> set[str]:
        return super().updated() | (self._moved or set())

    def average(self, *, include_buffers: bool) -> Average:
        self._averages.add(average := self._new_average(include_buffers))
        self.revision += 1
        return average

    def _new_average(self, include_buffers: bool) -> JaxAverage:
        return JaxAverage(self, self._placement, include_buffers)

    # Modes

    def layers(self) -> Mapping[str, Any]:
        return layers_of(self.get_model())

    def modes(self) -> dict[str, bool]:
        return _modes.modes_of(self._model)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        if modes:
            self._model = _modes.with_modes(self.get_model(), modes)

    def wake(self, *, has_key: bool, is_first: bool) -> None:
        model, has_random = self.get_model(), has_key or bool(self.structure.random)
        self._model, asleep = _modes.woken(
            model, self.trainable(), has_key=has_key, has_random=has_random
        )
        if asleep and is_first:  # later the mode is a hook's choice
            raise ConfigError(
                f"The whole model is in evaluation mode, in which {abridge(asleep)} would stay. "
                "Switch it to training mode before fit; or, if this is meant, freeze the layer or "
                "give the loss function a parameter named train."
            )

    @contextmanager
    def training(self) -> Iterator[None]:
        with self._placement.context():
            self._model = _modes.ready_to_train(self.get_model())
            try:
                yield
            finally:
                self._end_own_update()
                # They are gone only if the device failed, or Ctrl-C came twice, inside the step.
                if not any(leaf.is_deleted() for leaf in self.leaves if not is_key(leaf)):
                    self.get_model()

    @contextmanager
    def _in_mode(self, *, training: bool) -> Iterator[None]:
        model, was_evaluating = self.get_model(), self.is_evaluating
        flags, before = _modes.flags_of(model), _modes.own_mode(model)
        self._model, self.is_evaluating = _modes.switched(model, training=training), not training
        has_switched = _modes.own_mode(self._model) != before
        try:
            yield
        finally:
            model, self.is_evaluating = self.get_model(), was_evaluating
            if has_switched:
                model = _modes.switched(model, training=not training)
            self._model = _modes.with_flags(model, flags)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._placement.context():
            random = self.extra_state()
            own_update_at = self._own_update_at
            self._end_own_update()  # an average may stand in for frozen weights too
            try:
                with self._in_mode(training=False):
                    yield
            finally:
                if random:
                    self.load(random)
                self._own_update_at = own_update_at

    def as_in_training(self) -> AbstractContextManager[None]:
        is_needed = self.is_evaluating and _modes.has_own_modes(self._model)
        return self._in_mode(training=True) if is_needed else super().as_in_training()

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        # Forward passes change nothing. But a process that has all weights evaluates by itself.
        outer = self._local
        self.refresh()
        if self._placement.ranks.world_size > 1 and not self.forward_communicates:
            self._local = [self._placement.local_copy(leaf) for leaf in self.leaves]
        try:
            yield
        finally:
            self._local = outer

    def sharded(self) -> dict[str, Any]:
        """The arrays of which no device has all."""
        named = zip(self.structure.names, self.leaves, strict=True)
        return {name: it for name, it in named if not it.sharding.is_fully_replicated}

    @property
    def forward_communicates(self) -> bool:
        return self._placement.ranks.world_size > 1 and bool(self.sharded())


def _if_same_shape(current: Any, leaf: Any) -> Any:
    return current if current is not None and current.shape == jnp.shape(leaf) else None


def _check_succession(before: Structure, now: Structure) -> None:
    if sown := set(now.model.sown) - set(before.model.sown):
        raise ConfigError(
            f"The model's variables have changed: a forward pass outside the trainer has left "
            f"{abridge(sown)} in it. Remove that with nnx.pop(model, nnx.Intermediate)."
        )
    if not any(now.names[at] in before.index for at in now.parameters):
        raise ConfigError(
            f"The model's variables have changed ({abridge(set(now.names) ^ set(before.names))}), "
            "and none of its parameters is left. For another model, build a new Trainer."
        )
