"""Backward and step: one compiled call, or two if a hook wants to see the gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore import ConfigError
from hookcore._contracts.refusals import wrong_framework
from hookcore._data.micro_batches import PartSize
from hookcore._data.outputs import GRAD_NORM
from hookcore.backends.jax._compiled.batches import size_of
from hookcore.backends.jax._compiled.fitting import Fitter, bytes_for
from hookcore.backends.jax._compiled.functions import Numbers, UserFunction
from hookcore.backends.jax._compiled.program import Gradient, Program, Recipe, combine, global_norm
from hookcore.backends.jax._compiled.windows import Window, Windows
from hookcore.backends.jax._given import GivenGradients
from hookcore.backends.jax._optax.schedule_free import ScheduleFree
from hookcore.backends.jax._optax.schedules import InjectedSchedule, ScheduleAsScheduler
from hookcore.backends.jax._optimizer import OptimizerState, restored
from hookcore.backends.jax._sharding.unread import as_array
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.engine import Row, Scheduler, Step, UpdateOptions

_combine = jax.jit(combine, donate_argnums=0)
_global_norm = jax.jit(global_norm)


class JaxStep(Step):
    is_fused = False

    def __init__(
        self,
        optimizer: Any,
        state: OptimizerState,
        loss: UserFunction | None,
        weights: JaxWeights,
        tensors: JaxTensors,
        values: Numbers,
        key: Any,
        *,
        scales_loss: bool,
    ) -> None:
        self.optimizer, self._state, self._loss = optimizer, state, loss
        self._weights, self._tensors, self._where = weights, tensors, tensors.where
        self._takes = loss.takes if loss else set()
        self._values = values if "values" in self._takes else Numbers()
        self._key, self._scales_loss = key, scales_loss
        self._windows, self._schedule_free = Windows(self._where), ScheduleFree(state, weights)
        self._rates: Any = None
        self._widest = jax.dtypes.canonicalize_dtype(jnp.float64)
        self.scale_updates(None)
        self._rows: list[Row] | Any = []
        self._outputs: list[dict[str, Any]] | Any = []
        self._window = Window([], [None], [[]])
        self._keeps_outputs, self._was_fused = False, self.is_fused
        self._skipped_by_hooks = 0
        self._gradient: Gradient | None = None
        self._given: GivenGradients | None = None
        self.configure(UpdateOptions())

    def configure(self, options: UpdateOptions) -> None:
        self.options = options
        counters: dict[str, Any] = {}
        if "key" in self._takes:
            counters["key"] = self._key
        if options.skip_nonfinite or self._scales_loss:
            counters["skipped"] = np.int32(0)
        if self._scales_loss:
            counters.update(scale=np.float32(options.loss_scale), steady=np.int32(0))
        self._counts_skips = "skipped" in counters
        self._counters = {name: self._where.own(value) for name, value in counters.items()}
        self._programs: dict[Hashable, Program] = {}
        self._revision: int | None = None
        self.part_size = options.micro_batch and PartSize(options.micro_batch, "training")
        is_auto = options.micro_batch == "auto"
        self._fitter = Fitter(self.part_size, self._tensors) if is_auto else None

    # Updates

    def run(self, batches: list[Any]) -> Collection[Row]:
        weights = self._weights
        if self._loss is not None and self._loss.watch.names:
            self._drop_stale_programs()
        if weights.has_news(self._revision):
            self._catch_up()
        if not self._windows.passes_as_is or len(batches) > 1 or self.part_size:
            self._prepare(batches)
            if len(self._window.groups) > 1:
                self._backward()
                return self.apply(skip=False)
            [batches] = self._window.groups
        return self._run_at_once(batches)

    def _run_at_once(self, batches: list[Any]) -> Collection[Row]:
        weights, state, program = self._weights, self._state, self._program
        self._tracing = batches
        donated, fixed = program.divide(weights.leaves) if program.fixed else (weights.leaves, None)
        leaves, state.leaves, counters, rows, self._outputs = program.update(
            donated,
            fixed,
            state.leaves,
            self._counters or None,
            batches,
            self._rates,
            self._values.packed,
        )
        weights.leaves = filled(leaves, weights.leaves) if fixed else leaves
        if counters:
            self._counters = counters
        self._rows = rows = rows.items() if type(rows) is dict else ((program.usual_layout, rows),)
        state.is_used = True
        return rows

    def backward(self, batches: list[Any]) -> None:
        self._drop_stale_programs()
        if self._weights.has_news(self._revision):
            self._catch_up()
        self._prepare(batches)
        self._backward()

    def _prepare(self, batches: list[Any]) -> None:
        if self._fitter is not None:
            self._fitter.fit(batches, self._program, lambda: self._bytes_for(batches))
        self._window = self._windows.prepare(batches, self.part_size and self.part_size.most)

    def _bytes_for(self, batches: list[Any]) -> int:
        program, values = self._program, self._values.packed
        self._window = self._windows.prepare(batches, self.part_size.most)
        leaves, fixed = program.divide(self._weights.leaves)
        needs = []
        for group in self._window.groups:
            self._tracing = group
            if self._window.groups[1:]:
                needs.append(
                    bytes_for(program.backward, leaves, fixed, self._counters, group, values)
                )
            else:
                state = fixed or None, self._state.leaves, self._counters or None
                needs.append(bytes_for(program.update, leaves, *state, group, self._rates, values))
        return max(needs)

    def _backward(self) -> None:
        weights, program, values = self._weights, self._program, self._values.packed
        self._gradient, self._given, self._rows, self._outputs = None, None, [], []
        self._replay = program.replay(weights.leaves, self._counters, self._window.groups, values)
        for batches in self._window.groups:
            self._tracing = batches
            leaves, self._counters, gradient, rows, outputs = program.backward(
                *program.divide(weights.leaves), self._counters, batches, values
            )
            weights.leaves = filled(leaves, weights.leaves)
            self._gradient = (
                gradient if self._gradient is None else _combine(self._gradient, gradient)
            )
            self._rows += rows.items()
            self._outputs += outputs

    def apply(self, skip: bool) -> Collection[Row]:
        gradient, replay, self._gradient, self._replay = self._pending(), self._replay, None, None
        if skip:
            self._skipped_by_hooks += 1
            return self._rows
        weights, state = self._weights, self._state
        if weights.has_news(self._revision):
            self._catch_up(gradient.leaves)
        leaves, state.leaves, self._counters, norm = self._program.apply(
            *self._program.divide(weights.leaves),
            state.leaves,
            self._counters,
            gradient,
            self._rates,
            replay,
        )
        weights.leaves, state.is_used = filled(leaves, weights.leaves), True
        if norm is None or any(GRAD_NORM in names for (names, _), _ in self._rows):
            return self._rows
        return [*self._rows, (((GRAD_NORM,), 0), norm)]

    def _drop_stale_programs(self) -> None:
        if self._loss is not None and self._loss.is_stale():
            self._programs, self._revision = {}, None

    def _catch_up(self, gradients: Collection[str] | None = None) -> None:
        """Take the model back from user code, which may have changed more than its arrays."""
        weights, state = self._weights, self._state
        if self._loss is None:
            raise ConfigError("trainer.update() needs a loss_fn for this optimizer.")
        if weights.is_lent:
            weights.reclaim()
            self._windows.passes_as_is = None  # the data may be new too
        state.follow()
        flags = weights.trainable()
        if gradients is None and not any(flags.values()):
            raise ConfigError("Every parameter is frozen, so there is nothing to train.")
        # One that has been thawed since the backward pass moves from the next update on.
        moving = {it for it in state.shapes if flags[it] and (gradients is None or it in gradients)}
        weights.before_moving(moving)
        key = (weights.structure, state.prepare(moving))
        if key not in self._programs:
            state.check_moving(moving)
            recipe = Recipe(
                weights.structure,
                moving,
                self._loss,
                state,
                self.options,
                self._keeps_outputs or self.part_size is not None,
                lambda at: size_of((self._tracing if at < 0 else self._window.groups[at])[0]),
            )
            arrays = (weights.leaves, state.leaves, self._counters)
            self._programs[key] = Program(recipe, self._tensors, arrays)
        self._program = self._programs[key]
        self._revision = weights.revision if gradients is None else None

    @contextmanager
    def training(self) -> Iterator[None]:
        if self._loss and "train" not in self._takes:
            self._weights.wake(has_key="key" in self._takes, is_first=not self._state.is_used)
        with self._schedule_free.training():
            yield

    def evaluation_weights(self) -> dict[str, Any]:
        return self._schedule_free.evaluation_weights()

    # What the loss function returned

    def outputs(self) -> dict[str, Any]:
        outputs = {}
        for (names, _), numbers in list(self._rows)[-1:]:
            outputs = dict(zip(names, _unstack(self._numbers(numbers))[1:], strict=True))
            if self._program.adds_norm:
                outputs.pop(GRAD_NORM, None)
        if self._window.parts and (whole := self.window_outputs()):
            return whole[-1]
        if self._outputs:
            outputs |= self._windows.last_outputs(self._outputs[-1], self._window)
        return outputs

    def loss_row(self) -> tuple[Any, int]:
        for (names, _), numbers in reversed(self._rows):
            return numbers, 1 + names.index("loss")
        return super().loss_row()

    def keys(self) -> list[Any]:
        return [self._counters["key"]] if "key" in self._takes else []

    def has_weight(self) -> bool:
        return bool(self._outputs) and "weight" in self._outputs[-1]

    def _numbers(self, numbers: Any) -> Any:
        return numbers

    def keep_window_outputs(self) -> None:
        self._keeps_outputs, self._programs, self._revision = True, {}, None

    def window_outputs(self) -> list[dict[str, Any]]:
        own, parts = (
            self._windows.own_outputs(self._outputs or [], self._window),
            self._window.parts,
        )
        return list(parts.joined(dict(enumerate(own)), self._tensors).values()) if parts else own

    def skipped(self) -> int:
        on_device = int(self._counters["skipped"]) if self._counts_skips else 0
        return self._skipped_by_hooks + on_device

    def set_skipped(self, count: int) -> None:
        self._skipped_by_hooks = count
        if "skipped" in self._counters:
            self._counters["skipped"] = self._where.own(np.int32(0))

    # Gradients

    def trained_names(self) -> Collection[str]:
        return self._state.held_names()

    def take_gradients(self, gradients: Any) -> None:
        flags = self._weights.trainable()
        self._given = GivenGradients(gradients, [it for it in self.trained_names() if flags[it]])
        self._gradient = Gradient(self._given.named, None, None, None)

    def _pending(self) -> Gradient:
        assert self._gradient is not None  # the core allows this only in before_update
        return self._gradient

    def gradients(self) -> dict[str, Any]:
        flags, found = self._weights.trainable(), self._pending().leaves
        return {name: found[name] for name, flag in flags.items() if flag and name in found}

    def map_gradients(self, fn: Callable[[str, Any], Any], names: Collection[str]) -> None:
        for name, old in self.gradients().items():
            if name in names and (new := fn(name, old)) is not old:
                new = self._pending().leaves[name] = self._where.own(new, old)
                if self._given is not None:
                    self._given.replace(name, new)

    def grad_norm(self) -> float:
        return float(_global_norm(list(self.gradients().values())))

    def loss_scale(self) -> float:
        return float(self._counters["scale"]) if self._scales_loss else 1.0

    # Rates and options

    def get_lrs(self) -> list[float]:
        return self._state.rates

    def set_lrs(self, rates: list[float]) -> None:
        if rates:
            self._state.rates = list(rates)
            self._rates = np.array([*rates, self._factor], self._rates.dtype)

    def scale_updates(self, factor: float | None) -> None:
        if factor not in (None, 1):
            self._state.check_factor()
        self._factor, rates = 1.0 if factor is None else factor, self._state.rates
        is_needed = rates or factor is not None
        self._rates = np.array([*rates, self._factor], self._widest) if is_needed else None

    def scale_other_updates(self, factor: float) -> None:
        if factor != self._factor:
            self.scale_updates(factor)

    def lr(self) -> float | None:
        scheduled = self._state.scheduled_rate()
        if scheduled is not None:
            return scheduled * self._factor
        return self._state.rates[0] if self._state.rates else None

    def lrs(self) -> Sequence[float | None]:
        state = self._state
        if (first := self.lr()) is None:
            hidden = state.plain_rates() or [1.0] * (self._factor != 1)
            return [None, *(it * self._factor for it in hidden)]
        if not self.has_schedule():
            return state.rates
        return [first, *(it * self._factor for it in state.later_schedules()), *state.rates]

    def has_schedule(self) -> bool:
        return bool(self._state.anatomy.injected_schedules or self._state.anatomy.schedule_counts)

    def scheduler(self, native: Any) -> Scheduler | None:
        has_own = bool(self._state.anatomy.injected_schedules)
        if native is None:
            return InjectedSchedule() if has_own else None
        if isinstance(native, list | tuple):
            return self._one_for_each(native)
        if not callable(native) or hasattr(native, "step"):
            raise wrong_framework("scheduler", native, "jax", "an optax schedule")
        if not self.get_lrs():
            cause = "has two owners: it has a schedule already" if has_own else "is hidden in it"
            raise ConfigError(
                f"LrHook's scheduler cannot set the optimizer's learning rate, which {cause}. "
                "Build it as optax.inject_hyperparams(optax.adamw)(learning_rate=0.1)."
            )
        return ScheduleAsScheduler([native] * len(self.get_lrs()), self.set_lrs)

    def _one_for_each(self, schedules: Sequence[Any]) -> Scheduler:
        owners = self._state.rate_owners()
        if set(owners) != set(range(len(schedules))) or not all(map(callable, schedules)):
            raise ConfigError(
                "A list of schedulers needs one optax schedule for each optimizer, and each "
                "optimizer built as optax.inject_hyperparams(optax.adamw)(learning_rate=0.1)."
            )
        return ScheduleAsScheduler([schedules[at] for at in owners], self.set_lrs)

    def settings(self) -> dict[str, Any]:
        return self._state.settings()

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        self._state.set_settings(settings)

    # State

    def opt_state(self) -> Any:
        self._state.follow()
        return self._state.tree(is_averaged=self._schedule_free.is_in_model)

    def state_dict(self) -> dict[str, Any]:
        counters = {name: it for name, it in self._counters.items() if name != "skipped"}
        own = {"counters": counters, "skipped": self.skipped(), "fused": self.is_fused}
        return {**self._state.state_dict(), **own}

    def check_state(self, state: dict[str, Any]) -> None:
        self._state.check(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load(state)
        self._revision = None
        for name in state["counters"].keys() & self._counters.keys():
            self._counters[name] = restored(
                as_array(state["counters"][name]), self._counters[name], self._where
            )
        self.set_skipped(state["skipped"])
        self._was_fused = state.get("fused", False)

    def resume_differences(self) -> list[str]:
        if self._was_fused == self.is_fused:
            return []
        before, now = ("on", "off") if self._was_fused else ("off", "on")
        return [f"fuse was {before} and is {now}, which may round otherwise"]


def filled(new: list[Any], old: list[Any]) -> list[Any]:
    return [old[at] if leaf is None else leaf for at, leaf in enumerate(new)]


@jax.jit
def _unstack(numbers: Any) -> list[Any]:
    return list(numbers)
