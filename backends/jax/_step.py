"""Backward and step: one compiled call, or two if a hook wants to see the gradients."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from hookcore import ConfigError
from hookcore.backends.jax._forward import UserFunction
from hookcore.backends.jax._optimizer import (
    InjectedSchedule,
    OptimizerState,
    ScheduleAsScheduler,
    restored,
)
from hookcore.backends.jax._program import Gradient, Program, combine, global_norm
from hookcore.backends.jax._structure import Structure, path_name
from hookcore.backends.jax._tensors import JaxTensors, is_traceable, traceable
from hookcore.backends.jax._weights import JaxWeights
from hookcore.checks import abridge
from hookcore.engine import (
    RepeatedLast,
    Row,
    Scheduler,
    Step,
    UpdateOptions,
    leading_size,
    map_batch,
    wrong_framework,
)

_combine = jax.jit(combine, donate_argnums=0)
_global_norm = jax.jit(global_norm)


def _shapes(batch: Any) -> Any:
    leaves, tree = jax.tree.flatten(batch)
    return tree, [(getattr(it, "shape", ()), getattr(it, "dtype", type(it))) for it in leaves]


class JaxStep(Step):
    def __init__(
        self,
        optimizer: Any,
        loss_fn: Any,
        trains: tuple[str, ...] | None,
        weights: JaxWeights,
        tensors: JaxTensors,
        precision: str,
        key: Any,
    ) -> None:
        self.optimizer, self._weights, self._tensors = optimizer, weights, tensors
        self._where, self._key, self._scales_loss = tensors.where, key, precision == "fp16"
        self._loss = None if loss_fn is None else UserFunction(loss_fn, precision)
        self.optimizer_state = OptimizerState(optimizer, weights, trains, self._where)
        self._rates: Any = None
        self._factor = 1.0
        self.set_lrs(self.optimizer_state.rates)
        self._rows: list[Row] | Any = []
        self._arrays: dict[str, Any] = {}
        self._skipped_by_hooks = 0
        self._gradient: Gradient | None = None
        self._passes_as_is: bool | None = None
        self.configure(UpdateOptions())

    def configure(self, options: UpdateOptions) -> None:
        self.options = options
        counters: dict[str, Any] = {}
        if self._loss is not None and self._loss.takes_key:
            counters["key"] = self._key
        if options.skip_nonfinite or self._scales_loss:
            counters["skipped"] = np.int32(0)
        if self._scales_loss:
            counters.update(scale=np.float32(options.loss_scale), steady=np.int32(0))
        self._counters = {name: self._where.own(value) for name, value in counters.items()}
        self._programs: dict[Structure, Program] = {}
        self._structure: Structure | None = None

    def run(self, batches: list[Any]) -> Collection[Row]:
        weights, optimizer = self._weights, self.optimizer_state
        if weights.is_lent or weights.structure is not self._structure:
            self._catch_up()
        if self._passes_as_is and len(batches) == 1:
            self._tracing = batches[0]
        else:
            groups = self._groups(batches)
            if len(groups) > 1:
                self._backward(groups)
                return self.apply(skip=False)
            [(batches, self._tracing)] = groups
        weights.leaves, optimizer.leaves, self._counters, rows, self._arrays = self._update(
            weights.leaves, optimizer.leaves, self._counters, batches, self._rates
        )
        self._rows = rows = rows.items()
        return rows  # type: ignore[no-any-return]

    def backward(self, batches: list[Any]) -> None:
        self._catch_up()
        self._backward(self._groups(batches))

    def _backward(self, groups: list[tuple[list[Any], Any]]) -> None:
        weights, self._gradient, self._rows = self._weights, None, []
        for batches, self._tracing in groups:
            weights.leaves, self._counters, gradient, rows, self._arrays = self._program.backward(
                weights.leaves, self._counters, batches
            )
            self._gradient = (
                gradient if self._gradient is None else _combine(self._gradient, gradient)
            )
            self._rows += rows.items()

    def apply(self, skip: bool) -> Collection[Row]:
        gradient, self._gradient = self._gradient, None
        if skip:
            self._skipped_by_hooks += 1
            return self._rows
        self._catch_up()
        weights, optimizer = self._weights, self.optimizer_state
        weights.leaves, optimizer.leaves, self._counters = self._program.apply(
            weights.leaves, optimizer.leaves, self._counters, gradient, self._rates
        )
        return self._rows

    def _catch_up(self) -> None:
        """Take the model back from user code, which may have changed more than its arrays."""
        weights, optimizer = self._weights, self.optimizer_state
        if self._loss is None:
            raise ConfigError("trainer.update() needs a loss_fn for this optimizer.")
        if weights.is_lent:
            weights.reclaim()
            self._passes_as_is = None  # the data may be new too
        self._structure = structure = weights.structure
        if structure not in self._programs:
            state = (weights.leaves, optimizer.leaves, self._counters)
            program = Program(structure, self._loss, optimizer, self.options, self._tensors, state)
            program.samples_of = lambda: leading_size(self._tracing)
            self._programs[structure] = program
        self._program = self._programs[structure]
        self._update = self._program.update

    def _groups(self, batches: list[Any]) -> list[tuple[list[Any], Any]]:
        """The window as the fewest calls of `jit` that shapes allow, each with a sample batch."""
        where = self._where
        if self._passes_as_is is None:
            self._passes_as_is = where.is_implicit and all(map(is_traceable, batches))
        repeats_last = isinstance(batches, RepeatedLast)
        if not self._passes_as_is:
            batches = [traceable(batch) for batch in batches]
        if where.ranks.world_size > 1:
            batches = self._global(batches, repeats_last)
        elif not where.is_implicit:
            batches = [self._tensors.to_device(batch) for batch in batches]
        shapes = [_shapes(batch) for batch in batches] if len(batches) > 1 else []
        if all(it == shapes[0] for it in shapes):
            return [(batches, batches[0])]
        # One call for each batch, rather than a compilation for each combination of shapes.
        return [([batch], batch) for batch in batches]

    def _global(self, batches: list[Any], repeats_last: bool) -> list[Any]:
        """The batches of all processes, as arrays that span them."""
        where, ranks = self._where, self._where.ranks
        leaves = jax.tree.leaves(batches)
        if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
            return batches  # the loader has made them so
        can_join = not repeats_last and all(
            where.can_join(size := leading_size(batch))
            and all(np.shape(leaf)[:1] == (size,) for leaf in jax.tree.leaves(batch))
            for batch in batches
        )
        digest = zlib.crc32(repr([_shapes(batch) for batch in batches]).encode())
        largest, negated_smallest, cannot = ranks.maximum([digest, -digest, not can_join])
        if largest == -negated_smallest and not cannot:
            return [map_batch(_unless_none(where.joined_leaf), batch) for batch in batches]
        # Unequal batches, as at an epoch's end, cannot be parts of one array. All processes
        # then take each of them in turn, which gives the same weighted mean.
        own = batches[:-1] if repeats_last and ranks.rank else batches
        everyone = ranks.all_gather(map_batch(_unless_none(np.asarray), own))
        return [
            map_batch(_unless_none(where.shared_leaf), it) for theirs in everyone for it in theirs
        ]

    def outputs(self) -> dict[str, Any]:
        outputs = {}
        for (names, _), numbers in list(self._rows)[-1:]:
            outputs = dict(zip(names, _unstack(numbers)[1:], strict=True))
        return {**outputs, **self._arrays}

    def skipped(self) -> int:
        on_device = self._counters.get("skipped")
        return self._skipped_by_hooks + (0 if on_device is None else int(on_device))

    def forget_skipped(self) -> None:
        self.set_skipped(0)

    def set_skipped(self, count: int) -> None:
        self._skipped_by_hooks = count
        if "skipped" in self._counters:
            self._counters["skipped"] = self._where.own(np.int32(0))

    def take_gradients(self, gradients: Any) -> None:
        found = {path_name(path): it for path, it in jax.tree.leaves_with_path(gradients)}
        found = {name.removesuffix(".value") or "params": it for name, it in found.items()}
        names = [self._weights.structure.names[at] for at in self.optimizer_state.trained]
        if missing := set(names) - found.keys():
            raise ConfigError(
                f"There is no gradient for {abridge(missing)}. On JAX, pass before_update the "
                "gradients, in a tree like the model's."
            )
        self._gradient = Gradient([found[name] for name in names], None, None)

    def _pending_gradients(self) -> list[Any]:
        assert self._gradient is not None  # the core allows this only in before_update
        return self._gradient.leaves

    def gradients(self) -> dict[str, Any]:
        names = [self._weights.structure.names[at] for at in self.optimizer_state.trained]
        return dict(zip(names, self._pending_gradients(), strict=True))

    def grad_norm(self) -> float:
        return float(_global_norm(self._pending_gradients()))

    def loss_scale(self) -> float:
        return float(self._counters.get("scale", 1.0))

    def get_lrs(self) -> list[float]:
        return self.optimizer_state.rates

    def set_lrs(self, rates: list[float]) -> None:
        if rates:
            self.optimizer_state.rates, self._rates = list(rates), np.array(rates, np.float32)

    def scale_updates(self, factor: float | None) -> None:
        self._factor = 1.0 if factor is None else factor
        self._rates = None if factor is None else np.array([factor], np.float32)

    def lr(self) -> float | None:
        scheduled = self.optimizer_state.scheduled_rate()
        return super().lr() if scheduled is None else scheduled * self._factor

    def scheduler(self, native: Any) -> Scheduler | None:
        has_own = bool(self.optimizer_state.scheduled)
        if native is None:
            return InjectedSchedule() if has_own else None
        if not callable(native) or hasattr(native, "step"):
            raise wrong_framework("scheduler", native, "jax", "an optax schedule")
        if not self.get_lrs():
            cause = "has two owners: it has a schedule already" if has_own else "is hidden in it"
            raise ConfigError(
                f"LrHook's scheduler cannot set the optimizer's learning rate, which {cause}. "
                "Build it as optax.inject_hyperparams(optax.adamw)(learning_rate=0.1)."
            )
        return ScheduleAsScheduler(native, lambda rate: self.set_lrs([rate] * len(self.get_lrs())))

    def state_dict(self) -> dict[str, Any]:
        counters = {name: it for name, it in self._counters.items() if name != "skipped"}
        return {
            "state": self.optimizer_state.named(),
            "counters": counters,
            "skipped": self.skipped(),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        self.optimizer_state.check(state["state"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer_state.load(state["state"])
        for name in state["counters"].keys() & self._counters.keys():
            self._counters[name] = restored(
                state["counters"][name], self._counters[name], self._where
            )
        self.set_skipped(state["skipped"])


@jax.jit
def _unstack(numbers: Any) -> list[Any]:
    return list(numbers)


def _unless_none(function: Any) -> Any:
    return lambda leaf: None if leaf is None else function(leaf)
