"""`optax.lookahead`, which wants a pair of fast and slow weights, and gradients of the fast.

The model may be that pair. Any other is the fast weights, and the slow ones join the state.
With another transformation, these functions are its own `init` and `update`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import optax

from hookcore.backends.jax import _private
from hookcore.backends.jax._optax.anatomy import named_tuples


class WithSlowWeights(NamedTuple):
    inner_state: Any
    slow: Any


def init(optimizer: Any, params: Any) -> Any:
    is_pair = isinstance(params, optax.LookaheadParams)
    pair = params if is_pair else optax.LookaheadParams.init_synced(params)
    # Transformations before it in a chain keep state for the gradients.
    first = next(_private.closures(optimizer), None)
    state = optimizer.init(pair if first and first.maker == "lookahead" else pair.fast)
    looks_ahead = any(isinstance(it, optax.LookaheadState) for it in named_tuples(state))
    return WithSlowWeights(state, params) if looks_ahead and not is_pair else state


def update(optimizer: Any, gradients: Any, state: Any, params: Any, **extra: Any) -> Any:
    if isinstance(params, optax.LookaheadParams):
        gradients = gradients.fast
    if not isinstance(state, WithSlowWeights):
        return optimizer.update(gradients, state, params, **extra)
    pair = optax.LookaheadParams(params, state.slow)
    updates, inner = optimizer.update(gradients, state.inner_state, pair, **extra)
    return updates.fast, WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))
