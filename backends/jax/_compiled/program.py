"""The update as pure functions of flat lists of arrays, compiled once for each batch shape."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hookcore._data.outputs import GRAD_NORM, names_with
from hookcore._data.sizes import doubt_in
from hookcore.backends.jax._compiled.functions import UserFunction, summarise
from hookcore.backends.jax._model.structure import Structure
from hookcore.backends.jax._optimizer import Named, OptimizerState
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.engine import UpdateOptions

Leaves = list[Any]
Counters = dict[str, Any]
"""Whichever of "key", "skipped", "scale" and "steady" the options need."""


class Gradient(NamedTuple):
    """The weighted mean gradient of some batches."""

    leaves: Named
    weight: Any
    loss: Any
    is_void: Any
    """Whether each loss was a mean of nothing. None where the batches state no weight."""


class Replay(NamedTuple):
    """What gives a window's loss again, for other parameters."""

    buffers: dict[int, Any]
    key: Any
    groups: list[Leaves]
    values: Any


class Recipe(NamedTuple):
    """The parts of an update that are fixed when it is compiled."""

    structure: Structure
    moving: Collection[str]
    loss: UserFunction
    optimizer: OptimizerState
    options: UpdateOptions
    keeps_outputs: bool
    samples_of: Callable[[int], int]
    """Gives the size of the batches in a group that is being traced, by the group's index in the
    window; -1 is the present one. Their dicts have lost their order by then."""


def global_norm(leaves: Collection[Any]) -> Any:
    widened = (jnp.abs(it).astype(jnp.promote_types(it.real.dtype, jnp.float32)) for it in leaves)
    return jnp.sqrt(sum(jnp.sum(jnp.square(it)) for it in widened))


def combine(first: Gradient, second: Gradient) -> Gradient:
    weight = first.weight + second.weight
    total = jnp.where(weight > 0, weight, 1)

    def mean(a: Any, b: Any) -> Any:
        # Masked, because the mean over no tokens is NaN, and zero times NaN is NaN.
        a, b = jnp.where(first.weight > 0, a, 0), jnp.where(second.weight > 0, b, 0)
        return (a * (first.weight / total) + b * (second.weight / total)).astype(a.dtype)

    leaves = {name: mean(it, second.leaves[name]) for name, it in first.leaves.items()}
    is_sure = first.is_void is None or second.is_void is None
    is_void = None if is_sure else first.is_void & second.is_void
    return Gradient(leaves, weight, mean(first.loss, second.loss), is_void)


def _nothing(leaves: Named) -> Gradient:
    zero = jnp.zeros((), jnp.result_type(float))
    return Gradient(leaves, zero, zero, None)


class Program:
    """The parameters that it does not move come apart, as `fixed`, and are not donated. In their
    places `leaves` has None, going in and, unless the forward pass writes them, coming out."""

    def __init__(
        self, recipe: Recipe, tensors: JaxTensors, state: tuple[Leaves, Leaves, Counters]
    ) -> None:
        self._recipe, self._tensors, structure = recipe, tensors, recipe.structure
        self._places = {name: structure.index[name] for name in recipe.optimizer.shapes}
        self._moving = {name: at for name, at in self._places.items() if name in recipe.moving}
        self.fixed = sorted(set(structure.parameters).difference(self._moving.values()))
        self._written: set[int] = set()
        self.usual_layout: Any = None
        self.loops: dict[Hashable, Any] = {}
        """What `fuse` has compiled of it, which lasts as long as it does."""
        # On a mesh, the compiler would otherwise be free to move the state, and compile again.
        leaves, optimizer, counters = (
            jax.tree.map(lambda it: it.sharding, state) if tensors.where.mesh else (None,) * 3
        )
        outputs = tensors.where.everywhere if recipe.keeps_outputs else None
        everything = (leaves, optimizer, counters, None)
        self.jit = tensors.where.jit
        self.update = self.jit(
            self._update_alone,
            donate_argnums=(0, 2, 3),
            out_shardings=(leaves, optimizer, counters or None, None, outputs),
        )
        self.backward = self.jit(
            self._backward_alone,
            donate_argnums=(0, 2),
            out_shardings=(leaves, counters, None, None, outputs),
        )
        self.apply = self.jit(self._apply_alone, donate_argnums=(0, 2, 3), out_shardings=everything)
        self.adds_norm = False
        """Whether `update`'s row ends with the gradient norm. It shows once that is traced."""

    def divide(self, leaves: Leaves) -> tuple[Leaves, Leaves]:
        donated = list(leaves)
        for at in self.fixed:
            donated[at] = None
        return donated, [leaves[at] for at in self.fixed]

    def whole(self, leaves: Leaves, fixed: Leaves | None) -> Leaves:
        return _replaced(leaves, dict(zip(self.fixed, fixed or (), strict=True)))

    def _returned(self, leaves: Leaves) -> Leaves:
        return _replaced(leaves, dict.fromkeys(set(self.fixed) - self._written))

    def replay(self, leaves: Leaves, counters: Counters, groups: list[Leaves], values: Any) -> Any:
        if not self._recipe.optimizer.needs_loss:
            return None
        others = set(range(len(leaves))).difference(self._recipe.structure.parameters)
        buffers, key = jax.tree.map(
            jnp.copy, ({at: leaves[at] for at in others}, counters.get("key"))
        )
        return Replay(buffers, key, groups, values)

    # What is compiled

    def pure_update(
        self,
        leaves: Leaves,
        fixed: Leaves,
        optimizer: Leaves,
        counters: Counters,
        batches: Leaves,
        rates: Any,
        values: Any,
    ) -> Any:
        leaves = self.whole(leaves, fixed)
        replay = self.replay(leaves, counters, [batches], values)
        leaves, counters, gradient, rows, outputs = self._backward(
            leaves, counters, batches, values
        )
        leaves, *state, norm = self._apply(leaves, optimizer, counters, gradient, rates, replay)
        [((names, samples), numbers)] = rows.items()
        self.adds_norm = norm is not None and GRAD_NORM not in names
        if self.adds_norm:  # in the same row, since each further array costs a call microseconds
            layout = names_with((*names, GRAD_NORM), doubt_in(names)), samples
            rows = {layout: jnp.append(numbers, norm[1].astype(numbers.dtype))}
        return self._returned(leaves), *state, rows, outputs

    def _update_alone(
        self, leaves: Leaves, fixed: Leaves, optimizer: Leaves, counters: Any, *rest: Any
    ) -> Any:
        """Each dict costs a call microseconds. So None stands for an empty one, and the usual
        row's numbers come bare."""
        leaves, optimizer, counters, rows, outputs = self.pure_update(
            leaves, fixed, optimizer, counters or {}, *rest
        )
        self.usual_layout = self.usual_layout or next(iter(rows))
        rows, outputs = rows.get(self.usual_layout, rows), outputs if any(outputs) else None
        return leaves, optimizer, counters or None, rows, outputs

    def _backward_alone(self, leaves: Leaves, fixed: Leaves, *arguments: Any) -> Any:
        leaves, *rest = self._backward(self.whole(leaves, fixed), *arguments)
        return self._returned(leaves), *rest

    def _apply_alone(self, leaves: Leaves, fixed: Leaves, *arguments: Any) -> Any:
        leaves, *rest = self._apply(self.whole(leaves, fixed), *arguments)
        return _replaced(leaves, dict.fromkeys(self.fixed)), *rest

    # The gradient

    def _with(self, leaves: Leaves, parameters: Named) -> Leaves:
        return _replaced(leaves, {self._places[name]: it for name, it in parameters.items()})

    def _objective(self, leaves: Leaves, batch: Any, key: Any, values: Any, group: int = -1) -> Any:
        structure = self._recipe.structure
        batch = self._tensors.where.divided(batch)
        result, changes = self._recipe.loss(structure, leaves, batch, key, values)
        samples = self._recipe.samples_of(group)
        outputs, self._names, numbers = summarise(
            result, samples, structure, self._tensors, training=True
        )
        self._samples, self._loss_at = int(samples), 1 + self._names.index("loss")
        arrays = {name: it for name, it in outputs.items() if name not in self._names}
        return outputs["loss"], numbers, arrays, changes

    def _one_batch(self, leaves: Leaves, scale: Any, values: Any, batch: Any, key: Any) -> Any:
        def scaled_loss(moving: Named) -> tuple[Any, Any]:
            loss, *rest = self._objective(self._with(leaves, moving), batch, key, values)
            return loss if scale is None else loss.astype(jnp.float32) * scale, rest

        moving = {name: leaves[at] for name, at in self._moving.items()}
        gradients, (numbers, arrays, changes) = jax.grad(scaled_loss, has_aux=True)(moving)
        if scale is not None:
            gradients = {name: (it / scale).astype(it.dtype) for name, it in gradients.items()}
        weight, loss, is_void = numbers[0], numbers[self._loss_at], None
        is_sound = jnp.isfinite(loss) if self._recipe.options.skip_nonfinite else None
        if "weight" in arrays:
            is_void = (weight == 0) & ~jnp.isfinite(loss)
            is_sound = ~is_void if is_sound is None else is_sound
            gradients = {name: jnp.where(weight > 0, it, 0) for name, it in gradients.items()}
            loss = jnp.where(weight > 0, loss, 0)
        kept = self._keep(leaves, changes, is_sound)
        return kept, Gradient(gradients, weight, loss, is_void), numbers, arrays

    def _keep(self, before: Leaves, changes: dict[int, Any], is_sound: Any) -> Leaves:
        """What a forward pass leaves behind: random state, and the rest unless it spoilt that."""
        kept, random = _replaced(before, changes), set(self._recipe.structure.random)
        self._written.update(changes)
        for at in changes.keys() - random:
            kept[at] = jnp.asarray(kept[at], before[at].dtype)
            if is_sound is not None and kept[at].shape == before[at].shape:
                kept[at] = jnp.where(is_sound, kept[at], before[at])
        return kept

    def _backward(self, leaves: Leaves, counters: Counters, batches: Leaves, values: Any) -> Any:
        """The gradient of batches that all have the same shapes."""
        counters, scale = dict(counters), counters.get("scale")
        keys = None
        if "key" in counters:
            counters["key"], keys = _split(counters["key"], len(batches))
        if len(batches) == 1:
            key = None if keys is None else keys[0]
            leaves, gradient, numbers, arrays = self._one_batch(
                leaves, scale, values, batches[0], key
            )
            shown = [self._shown(numbers, arrays) if self._recipe.keeps_outputs else arrays]
            return leaves, counters, gradient, {(self._names, self._samples): numbers}, shown

        def add_batch(carry: tuple[Leaves, Gradient], inputs: Any) -> Any:
            after, gradient, numbers, arrays = self._one_batch(carry[0], scale, values, *inputs)
            return (after, combine(carry[1], gradient)), (numbers, arrays, gradient.is_void)

        # A scan, so that neither compile time nor activation memory grows with the window.
        zeros = {name: jnp.zeros_like(leaves[at]) for name, at in self._moving.items()}
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)
        (leaves, gradient), (numbers, arrays, is_void) = jax.lax.scan(
            add_batch, (leaves, _nothing(zeros)), (stacked, keys)
        )
        gradient = gradient._replace(is_void=None if is_void is None else is_void.all())
        row = jnp.concatenate([gradient.weight[None], _means(numbers, gradient.weight)])
        shown = [
            self._shown(*jax.tree.map(lambda it, at=at: it[at], (numbers, arrays)))
            for at in (range(len(batches)) if self._recipe.keeps_outputs else [-1])
        ]
        return leaves, counters, gradient, {(self._names, self._samples * len(batches)): row}, shown

    def _shown(self, numbers: Any, arrays: Named) -> Named:
        return {**dict(zip(self._names, numbers[1:], strict=True)), **arrays}

    def _loss_again(self, leaves: Leaves, replay: Replay, parameters: Named) -> Any:
        moving = {name: it for name, it in parameters.items() if name in self._moving}
        leaves = self._with(_replaced(leaves, replay.buffers), moving)
        total, key = _nothing({}), replay.key
        for at, batches in enumerate(replay.groups):
            key, keys = (None, [None] * len(batches)) if key is None else _split(key, len(batches))
            for batch, own in zip(batches, keys, strict=True):
                group = at if replay.groups[1:] else -1
                _, numbers, _, changes = self._objective(leaves, batch, own, replay.values, group)
                leaves = self._keep(leaves, changes, None)
                total = combine(total, Gradient({}, numbers[0], numbers[self._loss_at], None))
        return total.loss

    # The update

    def _apply(
        self,
        leaves: Leaves,
        optimizer: Leaves,
        counters: Counters,
        gradient: Gradient,
        rates: Any,
        replay: Replay | None,
    ) -> tuple[Leaves, Leaves, Counters, Any]:
        """With clipping, the last result has the gradient's weight and its norm before that."""
        recipe, options = self._recipe, self._recipe.options
        gradients = [gradient.leaves[name] for name in self._moving]
        norm = global_norm(gradients)  # the compiler drops it if nothing below uses it
        if options.clip_norm is not None:
            factor = jnp.minimum(1.0, options.clip_norm / norm)
            gradients = [(it * factor).astype(it.dtype) for it in gradients]
        if options.clip_value is not None:
            gradients = [jnp.clip(it, -options.clip_value, options.clip_value) for it in gradients]
        updates, stepped = recipe.optimizer.update(
            recipe.structure,
            dict(zip(self._moving, gradients, strict=True)),
            optimizer,
            {name: leaves[at] for name, at in self._places.items()},
            rates,
            gradient.loss,
            replay and partial(self._loss_again, leaves, replay),
        )
        before = {name: leaves[at] for name, at in self._moving.items()}
        after = optax.apply_updates(before, updates)
        goes_ahead = None if gradient.is_void is None else ~gradient.is_void
        if "skipped" in counters:
            is_finite = jnp.isfinite(norm) & jnp.isfinite(gradient.loss)
            goes_ahead = is_finite if goes_ahead is None else is_finite & goes_ahead
            counters = {**counters, "skipped": counters["skipped"] + ~is_finite}
        if goes_ahead is not None:
            after, stepped = jax.tree.map(
                partial(jnp.where, goes_ahead), (after, stepped), (before, optimizer)
            )
        if "scale" in counters and options.loss_scale_growth is not None:
            counters = counters | _next_scale(
                counters, norm, gradient.loss, options.loss_scale_growth
            )
        clipped = None if options.clip_norm is None else jnp.stack([gradient.weight, norm])
        return self._with(leaves, after), stepped, counters, clipped


def _replaced(leaves: Leaves, others: dict[int, Any]) -> Leaves:
    return [others.get(at, leaf) for at, leaf in enumerate(leaves)]


def _split(key: Any, batches: int) -> tuple[Any, Any]:
    keys = jax.random.split(key, batches + 1)
    return keys[0], keys[1:]


def _means(numbers: Any, total: Any) -> Any:
    weights, values = numbers[:, :1], jnp.where(numbers[:, :1] > 0, numbers[:, 1:], 0)
    # The sum is exact for small integers, and the shares cannot overflow.
    means = (values * weights).sum(0) / total
    return jnp.where(jnp.isfinite(means), means, (values * (weights / total)).sum(0))


def _next_scale(counters: Counters, norm: Any, loss: Any, growth: int) -> Counters:
    scale, steady = counters["scale"], counters["steady"] + 1
    overflowed, has_lasted = ~jnp.isfinite(norm), steady >= growth
    changed = jnp.where(
        overflowed, scale / 2, jnp.where(has_lasted, jnp.minimum(scale * 2, 2.0**60), scale)
    )
    # A loss that is not finite says nothing about the scale.
    return {
        "scale": jnp.where(jnp.isfinite(loss), changed, scale),
        "steady": jnp.where(
            jnp.isfinite(loss), jnp.where(overflowed | has_lasted, 0, steady), steady - 1
        ),
    }
