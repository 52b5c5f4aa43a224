"""The state of one or several optax transformations as a flat list, and their update."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hookcore import CheckpointError, ConfigError, UnsupportedError
from hookcore._contracts.refusals import check_same_tensors
from hookcore.backends.jax import _private
from hookcore.backends.jax._compiled.flow import Marks, spread
from hookcore.backends.jax._model.structure import Structure, is_key
from hookcore.backends.jax._optax import lookahead as _lookahead
from hookcore.backends.jax._optax.anatomy import Anatomy, named_tuples
from hookcore.backends.jax._optax.schedules import Table, as_float
from hookcore.backends.jax._optax.selection import Selection
from hookcore.backends.jax._sharding.placement import Placement
from hookcore.backends.jax._sharding.unread import in_groups, replace_each
from hookcore.backends.jax._weights import JaxWeights, copy_all
from hookcore.checks import abridge

Named = dict[str, Any]
_OF_THE_LOSS = ("value_fn", "obj_fn", "grad_fn")


class OptimizerState:
    """A parameter that misses updates falls behind the state's counts, as it does in PyTorch.

    Those that have missed the same ones are a cohort. Once there are cohorts, `leaves` ends
    with a vector of how many each parameter has missed.
    """

    def __init__(
        self, optimizers: list[Any], selection: Selection, weights: JaxWeights, where: Placement
    ) -> None:
        self._optimizers, self._selection = optimizers, selection
        self._weights, self._where = weights, where
        self._asked = set().union(*map(_private.extra_arguments, optimizers))
        self._options = {
            f"{name} of optimizer {at + 1}" if at else name: value
            for at, optimizer in enumerate(optimizers)
            for name, value in _private.options_of(optimizer).items()
        }
        schedule = next(filter(None, map(_private.own_schedule, optimizers)), None)
        self._schedule = schedule and Table(schedule)
        self.cohorts: dict[str, int] = {}
        self.is_used = False
        """Whether it has made an update, here or in the run that it has been loaded from."""
        self.generation = 0
        """Goes up when compiled programs no longer fit."""
        weights.refresh()
        self._build()
        for at, name in self.anatomy.hyperparameters.items():
            if name in ("b1", "b2") and self.leaves[at].itemsize == 2 and self.leaves[at] == 1:
                raise ConfigError(
                    f"inject_hyperparams has rounded {name} to 1, which makes updates NaN. "
                    "Pass it hyperparam_dtype=jnp.float32."
                )
        self.rates = [as_float(self.leaves[at]) for at in self._settable]
        weights.add_optimizer(selection)

    # The state

    def _held(self) -> tuple[list[list[str]], Named]:
        weights = self._weights
        groups = self._selection.of(weights.structure, weights.leaves)
        index = weights.structure.index
        return groups, {name: weights.leaves[index[name]] for it in groups for name in it}

    def held_names(self) -> Collection[str]:
        self._weights.refresh()
        return self._held()[1].keys()

    def _trees(self, structure: Structure, named: Named) -> list[Any]:
        return [
            structure.model.subtree(
                [structure.index[it] for it in group], [named[it] for it in group]
            )
            for group in self._groups
        ]

    def _build(self) -> None:
        self._groups, parameters = self._held()
        self.shapes = {name: it.shape for name, it in parameters.items()}
        """Those of the parameters that it holds."""
        self._edits, self.generation = self._weights.edits, self.generation + 1
        trees = self._trees(self._weights.structure, parameters)
        states = list(map(_lookahead.init, self._optimizers, trees))
        state = tuple(states) if states[1:] else states[0]
        self.anatomy = Anatomy(state, trees, self._groups)
        self._asked |= self.anatomy.asks
        self.needs_loss = bool(self._asked.intersection(_OF_THE_LOSS))
        if any(map(_is_monitor, named_tuples(state))):
            state = self._with_measurements(state, parameters)
            self.anatomy = Anatomy(state, trees, self._groups)
        # Copies, since one array in two places could not be donated.
        self.leaves = leaves = jax.tree.leaves(state)
        del state, states  # so that each goes when it has been copied
        replace_each(leaves, self._where.own)
        self._find_rates(parameters)

    def _with_measurements(self, state: Any, parameters: Named) -> Any:
        """`optax.monitor` adds them in its first update, and `leaves` must not grow."""

        def filled(now: Any, later: Any) -> Any:
            if not _is_monitor(now):
                return now
            return now._replace(measurements=jax.tree.map(jnp.zeros_like, later.measurements))

        later = jax.eval_shape(self._trial, state, parameters)[1]
        return jax.tree.map(filled, state, later, is_leaf=_is_monitor)

    def _trial(self, state: Any, named: Named) -> tuple[Named, Any]:
        """An update to trace, in which the parameters are their own gradients."""
        loss = (lambda it: sum(jnp.sum(abs(x)) for x in it.values())) if self.needs_loss else None
        return self._transform(self._weights.structure, named, state, named, jnp.zeros(()), loss)

    def follow(self) -> None:
        """Catch up with parameters that have come or gone, or were loaded before any update."""
        self._weights.refresh()
        before, shapes = self.shapes, {name: it.shape for name, it in self._held()[1].items()}
        if shapes == before and (self.is_used or self._edits == self._weights.edits):
            return
        anatomy, missed = self.anatomy, self._missed()
        kept = {
            name: self.leaves[at]
            for at, name in enumerate(anatomy.names)
            if self.is_used or at in anatomy.hyperparameters
            if at not in anatomy.owners or shapes.get(it := anatomy.owners[at]) == before[it]
        }
        generation, self.leaves = self.generation, []
        self._build()
        self.generation = generation if shapes == before else self.generation
        for at, name in enumerate(self.anatomy.names):
            if name in kept and kept[name].shape == self.leaves[at].shape:
                self.leaves[at] = kept[name]
        if self.is_used and self.anatomy.own_counts:
            count, same = (
                int(self.leaves[self.anatomy.own_counts[0]]),
                shapes.items() & before.items(),
            )
            new = 1 + max(self.cohorts.values(), default=0)
            self._set_cohorts(
                {
                    name: (self.cohorts.get(name, 0), missed.get(name, 0))
                    if (name, shape) in same
                    else (new, count)
                    for name, shape in shapes.items()
                }
            )
        else:
            self._set_cohorts({})

    def _missed(self) -> dict[str, int]:
        counts = np.asarray(self.leaves[-1]).tolist() if self.cohorts else []
        return dict(zip(self.cohorts, counts, strict=True))

    def _set_cohorts(self, places: Mapping[str, Any]) -> None:
        """`places` has each parameter's cohort and the number of updates that it has missed."""
        self.generation += bool(places) != bool(self.cohorts)
        self.cohorts = {name: places[name][0] for name in self.shapes} if places else {}
        del self.leaves[len(self.anatomy.names) :]
        if places:
            missed = np.array([places[name][1] for name in self.shapes], np.int32)
            self.leaves.append(self._where.own(missed))

    def prepare(self, moving: Collection[str]) -> Hashable:
        """Before updates that move only these. Return all that a compiled one depends on."""
        if self.anatomy.own_counts and (self.cohorts or len(moving) < len(self.shapes)):
            if not self.cohorts:
                self._set_cohorts(dict.fromkeys(self.shapes, (0, 0)))
            numbers: dict[Hashable, int] = {}
            self.cohorts = {
                name: numbers.setdefault((cohort, name in moving), len(numbers))
                for name, cohort in self.cohorts.items()
            }
        return self.generation, frozenset(moving), tuple(self.cohorts.values())

    def tree(self, *, is_averaged: bool) -> Any:
        leaves = copy_all(self.leaves[: len(self.anatomy.names)])
        for at in set(self.anatomy.averages.values()) if is_averaged else ():
            leaves[at] = jnp.ones_like(leaves[at])  # schedule_free_eval_params then changes nothing
        return self.anatomy.tree.unflatten(leaves)

    def _named(self) -> Named:
        self.follow()
        return dict(zip(self.anatomy.names, self.leaves, strict=False))

    def state_dict(self) -> Named:
        state = self._named()
        cohorts = {name: [self.cohorts[name], it] for name, it in self._missed().items()}
        return {"state": state, "cohorts": cohorts}

    def check(self, saved: Named) -> None:
        own = {k: jax.random.key_data(it) if is_key(it) else it for k, it in self._named().items()}
        # Format 2 has slots for the statistics of nnx modules in a list or dict, too.
        buffers = self._weights.tensors().keys() - self._weights.parameter_names()
        ends = tuple(f".{name}" for name in buffers)
        state = {k: it for k, it in saved["state"].items() if k in own or not k.endswith(ends)}
        check_same_tensors(state, own, CheckpointError, "Its state has other parts")

    def load(self, saved: Named) -> None:
        for group in in_groups(dict(enumerate(saved["state"][name] for name in self._named()))):
            for at in list(group):
                self.leaves[at] = restored(group.pop(at), self.leaves[at], self._where)
        self._set_cohorts(saved.get("cohorts", {}))
        self.is_used = True

    # Rates and options

    def _find_rates(self, parameters: Named) -> None:
        """Choose injected rates so that none but one acts on each parameter."""
        candidates = [] if self.anatomy.injected_schedules else self.anatomy.rate_candidates()
        self._settable: list[int] = []
        self._without_rate = set(parameters)
        marks = self._sources(parameters, lambda at: {at} & {*candidates}) if candidates else {}
        for at in candidates:
            reached = {name for name, it in marks.items() if at in it}
            if reached <= self._without_rate:
                self._settable.append(at)
                self._without_rate -= reached
        self._settable.sort()

    def _sources(self, parameters: Named, mark: Callable[[int], Any]) -> dict[str, Marks]:
        """The marks that reach each update. `mark` gives those of `leaves`, then gradients."""

        def update(leaves: list[Any], values: list[Any]) -> list[Any]:
            named = dict(zip(parameters, values, strict=True))
            updates = self._trial(self.anatomy.tree.unflatten(leaves), named)[0]
            return [updates[name] for name in parameters]

        leaves = self.leaves[: len(self.anatomy.names)]
        jaxpr = jax.make_jaxpr(update)(leaves, list(parameters.values())).jaxpr
        marks = spread(jaxpr, [frozenset(mark(at)) for at in range(len(jaxpr.invars))])
        return dict(zip(parameters, marks, strict=True))

    def check_factor(self) -> None:
        """Raise if a factor on the updates would not be one on the learning rate."""
        for kind, names in self.anatomy.steering.items():
            if names & self._without_rate:
                raise ConfigError(
                    f"A hook sets a factor on the learning rate, which is hidden in a {kind} "
                    "optimizer, and a factor on its updates is not the same. Build it with "
                    "optax.inject_hyperparams and a number as its learning rate."
                )

    def check_moving(self, names: set[str]) -> None:
        """Raise if updates would move running statistics."""
        found = names & self._selection.statistics(self._weights.structure, self._weights.leaves)
        sources = self._sources(self._held()[1], lambda at: [True]) if found else {}
        moved = [it for it in found if sources[it]]  # not under optax.set_to_zero
        if any("_overwrite_with_gradient" in it for it in moved):
            raise UnsupportedError(
                "The scales of linen's fp8 layers are to be replaced by their gradients, which an "
                "optimizer does not do. Make the update in a step_fn, with flax's TrainState."
            )
        if moved:
            raise ConfigError(
                f"The optimizer would train {abridge(sorted(moved), 3)} as weights, and no forward "
                'pass would update them. Build Trainer(variables["params"], ..., '
                'state=variables["batch_stats"]), and return the new ones under "state". If they '
                'are to stay fixed, pass trains="params".'
            )

    def plain_rates(self) -> list[float]:
        """Those that are numbers inside the transformation."""
        return [it for name, it in self._options.items() if name.startswith("learning_rate")]

    def rate_owners(self) -> list[int]:
        """For each of `rates`, the index of its optimizer."""
        names = (self.anatomy.names[at] for at in self._settable)
        return [int(it.partition(".")[0]) if self._optimizers[1:] else 0 for it in names]

    def scheduled_rate(self) -> float | None:
        """That of the latest update, or before any of the first."""
        anatomy = self.anatomy
        if anatomy.injected_schedules:
            return as_float(self.leaves[anatomy.injected_schedules[0]])
        if self._settable or self._schedule is None or not anatomy.schedule_counts:
            return None
        return self._schedule(max(int(self.leaves[anatomy.schedule_counts[0]]) - 1, 0))

    def later_schedules(self) -> list[float]:
        """The rates of the injected schedules after the one that `scheduled_rate` gives."""
        return [as_float(self.leaves[at]) for at in self.anatomy.injected_schedules[1:]]

    def _injected(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for at, name in self.anatomy.hyperparameters.items():
            if at not in self._settable and not self.leaves[at].ndim:
                is_taken = name in found or name in self._options
                found[self.anatomy.names[at] if is_taken else name] = at
        return found

    def settings(self) -> Named:
        injected = self._injected()
        values = jax.device_get([self.leaves[at] for at in injected.values()])
        return self._options | dict(zip(injected, map(as_float, values), strict=True))

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        for name, at in self._injected().items():
            if name in settings:
                self.leaves[at] = self._where.own(np.array(settings[name]), self.leaves[at])

    # Inside `jit`

    def update(
        self,
        structure: Structure,
        gradients: Named,
        leaves: list[Any],
        parameters: Named,
        rates: Any,
        value: Any,
        loss_at: Callable[[Named], Any] | None,
    ) -> tuple[Named, list[Any]]:
        """The updates of the parameters that have `gradients`, and the next `leaves`.

        `rates` is None, or the settable rates followed by a factor for parameters without one.
        """
        anatomy, moving = self.anatomy, set(gradients)
        leaves, more = list(leaves[: len(anatomy.names)]), leaves[len(anatomy.names) :]
        for group, at in enumerate(self._settable):
            leaves[at] = rates[group].astype(leaves[at].dtype)
        gradients = {it: gradients.get(it, jnp.zeros_like(parameters[it])) for it in parameters}
        cohorts: dict[int, list[str]] = {}
        for name in filter(moving.__contains__, self.shapes):
            cohorts.setdefault(self.cohorts.get(name, 0), []).append(name)
        updates: Named = {}
        stepped = list(leaves)
        # The compiler drops each call's work for the parameters of the other cohorts.
        for names in cohorts.values():
            missed = more[0][list(self.shapes).index(names[0])] if more else 0
            counts = anatomy.own_counts if more else ()
            own = [it - missed if at in counts else it for at, it in enumerate(leaves)]
            state = anatomy.tree.unflatten(own)
            found, state = self._transform(structure, gradients, state, parameters, value, loss_at)
            if len(after := jax.tree.leaves(state)) != len(own):
                raise UnsupportedError(
                    "The optimizer's update gives a state with other arrays than its init. Let "
                    "init create them all, as zeros if need be."
                )
            updates |= {name: found[name] for name in names}
            for at, leaf in enumerate(after):
                if at not in anatomy.owners or anatomy.owners[at] in names:
                    stepped[at] = leaf + missed if at in counts else leaf
        for name in self._without_rate & moving if rates is not None else ():
            updates[name] = (updates[name] * rates[-1]).astype(updates[name].dtype)
        if more and cohorts:
            at = anatomy.own_counts[0]  # under MultiSteps it does not move each time
            stays = np.array([name not in moving for name in self.shapes])
            more = [more[0] + stays * (stepped[at] - leaves[at]).astype(jnp.int32)]
        return updates, stepped + more

    def _transform(
        self,
        structure: Structure,
        gradients: Named,
        state: Any,
        parameters: Named,
        value: Any,
        loss_at: Callable[[Named], Any] | None,
    ) -> tuple[Named, Any]:
        if self.anatomy.wants_each_sample:
            raise UnsupportedError(
                "optax's DP-SGD needs a gradient for each sample, and the trainer makes one for "
                "the batch. Compute them with jax.vmap, and make the update in a step_fn."
            )
        states = list(state) if self._optimizers[1:] else [state]
        trees = zip(
            self._trees(structure, gradients), self._trees(structure, parameters), strict=True
        )
        updates: Named = {}
        for at, (gradient_tree, parameter_tree) in enumerate(trees):
            optimizer, names, extra = self._optimizers[at], self._groups[at], {}
            if isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps):
                extra = {"grad": gradient_tree, "value": value, **self._of_the_loss(names, loss_at)}
            if self.anatomy.steering.get("SAM", set()).intersection(names):  # it takes no others
                extra = {name: it for name, it in extra.items() if name == "grad_fn"}
            found, states[at] = _lookahead.update(
                optimizer, gradient_tree, states[at], parameter_tree, **extra
            )
            updates.update(zip(names, jax.tree.leaves(found), strict=True))
        return updates, tuple(states) if states[1:] else states[0]

    def _of_the_loss(self, names: list[str], loss_at: Callable[[Named], Any] | None) -> Named:
        """For optimizers that evaluate the loss again, as along a line."""
        if loss_at is None:
            return {}

        def value_fn(tree: Any) -> Any:
            return loss_at(dict(zip(names, jax.tree.leaves(tree), strict=True)))

        others = {"obj_fn": value_fn, "grad_fn": lambda tree, *_: jax.grad(value_fn)(tree)}
        return {"value_fn": value_fn} | {name: others[name] for name in others.keys() & self._asked}


def _is_monitor(node: Any) -> bool:
    return isinstance(node, optax.MonitorState)


def restored(stored: Any, like: Any, placement: Placement) -> Any:
    """A stored array, placed as `like` is. Its type is kept, which optax may have widened."""
    if is_key(like):
        return placement.own(jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like)))
    return placement.own(
        stored, jax.ShapeDtypeStruct(like.shape, stored.dtype, sharding=like.sharding)
    )
