"""The update as pure functions of flat lists of arrays, compiled once for each batch shape."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hookcore.backends.jax._forward import UserFunction, summarise
from hookcore.backends.jax._optimizer import OptimizerState
from hookcore.backends.jax._structure import Structure
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.engine import UpdateOptions

Leaves = list[Any]
Counters = dict[str, Any]
"""Whichever of "key", "skipped", "scale" and "steady" the options need."""


class Gradient(NamedTuple):
    """The weighted mean gradient of some batches."""

    leaves: Leaves
    weight: Any
    loss: Any


def global_norm(leaves: Leaves) -> Any:
    return jnp.sqrt(sum(jnp.sum(jnp.square(jnp.abs(it).astype(jnp.float32))) for it in leaves))


def combine(first: Gradient, second: Gradient) -> Gradient:
    weight = first.weight + second.weight
    total = jnp.where(weight > 0, weight, 1)

    def mean(a: Any, b: Any) -> Any:
        # Masked, because the mean over no tokens is NaN, and zero times NaN is NaN.
        a, b = jnp.where(first.weight > 0, a, 0), jnp.where(second.weight > 0, b, 0)
        return (a * (first.weight / total) + b * (second.weight / total)).astype(a.dtype)

    leaves = list(map(mean, first.leaves, second.leaves))
    return Gradient(leaves, weight, mean(first.loss, second.loss))


class Program:
    def __init__(
        self,
        structure: Structure,
        loss: UserFunction,
        optimizer: OptimizerState,
        options: UpdateOptions,
        tensors: JaxTensors,
        state: tuple[Leaves, Leaves, Counters],
    ) -> None:
        self.structure, self._loss, self._optimizer = structure, loss, optimizer
        self._options, self._tensors = options, tensors
        self.samples_of: Any = None
        """Gives the size of a batch being traced, whose dicts have lost their order by then."""
        # On a mesh, the compiler would otherwise be free to move the state, and compile again.
        leaves, optimizer_leaves, counters = (
            jax.tree.map(lambda it: it.sharding, state) if tensors.where.mesh else (None,) * 3
        )
        everything = (leaves, optimizer_leaves, counters)
        self.update = jax.jit(
            self._update, donate_argnums=(0, 1, 2), out_shardings=(*everything, None, None)
        )
        self.backward = jax.jit(
            self._backward,
            donate_argnums=(0, 1),
            out_shardings=(leaves, counters, None, None, None),
        )
        self.apply = jax.jit(self._apply, donate_argnums=(0, 1, 2), out_shardings=everything)

    def _update(
        self, leaves: Leaves, optimizer: Leaves, counters: Counters, batches: Leaves, rates: Any
    ) -> Any:
        def loss_at(parameters: Any) -> Any:
            """For optax transformations that search along a line."""
            total = Gradient([], jnp.float32(0), jnp.float32(0))
            trial = self._with(leaves, jax.tree.leaves(parameters))
            for batch in batches:
                numbers = self._objective(trial, batch, counters.get("key"))[1]
                total = combine(total, Gradient([], numbers[0], numbers[1 + self._loss_at]))
            return total.loss

        after, later_counters, gradient, rows, arrays = self._backward(leaves, counters, batches)
        state = self._apply(after, optimizer, later_counters, gradient, rates, value_fn=loss_at)
        return (*state, rows, arrays)

    def _with(self, leaves: Leaves, trained: Leaves) -> Leaves:
        replaced = dict(zip(self._optimizer.trained, trained, strict=True))
        return [replaced.get(at, leaf) for at, leaf in enumerate(leaves)]

    def _objective(self, leaves: Leaves, batch: Any, key: Any) -> tuple[Any, Any, Any, Leaves]:
        result, model = self._loss(self.structure, leaves, batch, key)
        self._samples = self.samples_of()
        outputs, self._names, numbers = summarise(
            result, self._samples, self._tensors, training=True
        )
        self._loss_at = self._names.index("loss")
        arrays = {name: it for name, it in outputs.items() if name not in self._names}
        return outputs["loss"], numbers, arrays, self.structure.leaves_of(model)

    def _one_batch(self, leaves: Leaves, scale: Any, batch: Any, key: Any) -> Any:
        def scaled_loss(trained: Leaves) -> tuple[Any, Any]:
            loss, *rest = self._objective(self._with(leaves, trained), batch, key)
            return loss if scale is None else loss.astype(jnp.float32) * scale, rest

        trained = [leaves[at] for at in self._optimizer.trained]
        gradients, (numbers, arrays, after) = jax.grad(scaled_loss, has_aux=True)(trained)
        if scale is not None:
            gradients = [(it / scale).astype(it.dtype) for it in gradients]
        weight, loss = numbers[0], numbers[1 + self._loss_at]
        if "weight" in arrays:
            gradients = [jnp.where(weight > 0, it, 0) for it in gradients]
            loss = jnp.where(weight > 0, loss, 0)
        kept = self._keep(leaves, after, jnp.isfinite(loss))
        return kept, Gradient(gradients, weight, loss), numbers, arrays

    def _keep(self, before: Leaves, after: Leaves, is_finite: Any) -> Leaves:
        """What a forward pass leaves behind: random state, and statistics unless it spoilt them."""
        kept = list(before)
        random = set(self.structure.random)
        for at in set(range(len(before))) - set(self.structure.parameters):
            if at in random:
                kept[at] = after[at]
            else:
                new = jnp.asarray(after[at], before[at].dtype)
                kept[at] = (
                    jnp.where(is_finite, new, before[at]) if self._options.skip_nonfinite else new
                )
        return kept

    def _backward(self, leaves: Leaves, counters: Counters, batches: Leaves) -> Any:
        """The gradient of batches that all have the same shapes."""
        counters, scale = dict(counters), counters.get("scale")
        keys = None
        if "key" in counters:
            split = jax.random.split(counters["key"], len(batches) + 1)
            counters["key"], keys = split[0], split[1:]
        if len(batches) == 1:
            key = None if keys is None else keys[0]
            leaves, gradient, numbers, arrays = self._one_batch(leaves, scale, batches[0], key)
            return leaves, counters, gradient, {(self._names, self._samples): numbers}, arrays

        def add_batch(carry: tuple[Leaves, Gradient], inputs: Any) -> Any:
            after, gradient, numbers, arrays = self._one_batch(carry[0], scale, *inputs)
            return (after, combine(carry[1], gradient)), (numbers, arrays)

        # A scan, so that neither compile time nor activation memory grows with the window.
        zeros = [jnp.zeros_like(leaves[at]) for at in self._optimizer.trained]
        start = (leaves, Gradient(zeros, jnp.float32(0), jnp.float32(0)))
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)
        (leaves, gradient), (numbers, arrays) = jax.lax.scan(add_batch, start, (stacked, keys))
        weights = numbers[:, :1]
        sums = jnp.where(weights > 0, numbers[:, 1:] * weights, 0).sum(0)
        means = jnp.concatenate([gradient.weight[None], sums / gradient.weight])
        last = {name: numbers[-1, 1 + at] for at, name in enumerate(self._names)}
        last.update(jax.tree.map(lambda it: it[-1], arrays))
        return (
            leaves,
            counters,
            gradient,
            {(self._names, self._samples * len(batches)): means},
            last,
        )

    def _apply(
        self,
        leaves: Leaves,
        optimizer: Leaves,
        counters: Counters,
        gradient: Gradient,
        rates: Any,
        **extra: Any,
    ) -> tuple[Leaves, Leaves, Counters]:
        options, gradients = self._options, gradient.leaves
        norm = global_norm(gradients)  # the compiler drops it if nothing below uses it
        if options.clip_norm is not None:
            factor = jnp.minimum(1.0, options.clip_norm / norm)
            gradients = [(it * factor).astype(it.dtype) for it in gradients]
        if options.clip_value is not None:
            gradients = [jnp.clip(it, -options.clip_value, options.clip_value) for it in gradients]
        before = [leaves[at] for at in self._optimizer.trained]
        updates, stepped = self._optimizer.update(
            self.structure, gradients, optimizer, before, rates, value=gradient.loss, **extra
        )
        after = optax.apply_updates(before, updates)
        if "skipped" in counters:
            is_finite = jnp.isfinite(norm) & jnp.isfinite(gradient.loss)
            after, stepped = jax.tree.map(
                lambda new, old: jnp.where(is_finite, new, old),
                (after, stepped),
                (before, optimizer),
            )
            counters = {**counters, "skipped": counters["skipped"] + ~is_finite}
        if "scale" in counters and options.loss_scale_growth is not None:
            counters = {
                **counters,
                **_next_scale(counters, norm, gradient.loss, options.loss_scale_growth),
            }
        return self._with(leaves, after), stepped, counters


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
