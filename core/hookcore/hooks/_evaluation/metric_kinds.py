"""The kinds of metric that `MetricHook` takes, behind one interface.

An object's framework need not be the trainer's. It is never imported here: the user has loaded it.
"""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hookcore import ConfigError
from hookcore.tools import map_batch, signature

Batch = list[Any]
ToNumpy = Callable[[Any], Any]
Inputs = Sequence[str] | Mapping[str, str]


class Tally:
    """One pass of a plain function, which gets the whole arrays at the end."""

    def __init__(self, metric: Any, inputs: Inputs, owner: str, padding: int | None = None) -> None:
        self._metric, self._inputs, self._owner, self._padding = metric, inputs, owner, padding
        self._batches: list[Batch] = []

    def add(self, batch: Batch, to_numpy: ToNumpy) -> None:
        self._batches.append(copy.deepcopy(to_numpy(batch)))  # a loader may reuse its arrays

    def result(self) -> Any:
        import numpy as np

        wholes = []
        for key, parts in zip(self._inputs, zip(*self._batches, strict=True), strict=True):
            try:
                wholes.append(np.concatenate(self._padded([np.atleast_1d(it) for it in parts])))
            except ValueError as error:
                raise ConfigError(
                    f"{self._owner} cannot join the batches' {key!r} along their first axis "
                    f"({error}). Pad them to one shape, or flatten them."
                ) from None
        return self._call(self._metric, wholes)

    def _padded(self, parts: list[Any]) -> list[Any]:
        """At the end of each axis but the first, where the host would."""
        import numpy as np

        if self._padding is None or len({it.shape[1:] for it in parts}) == 1:
            return parts
        widest = np.max([it.shape[1:] for it in parts], axis=0)
        gaps = ([(0, 0), *((0, gap) for gap in widest - it.shape[1:])] for it in parts)
        return [
            np.pad(it, own, constant_values=self._padding)
            for it, own in zip(parts, gaps, strict=True)
        ]

    def _call(self, function: Callable[..., Any], values: Batch) -> Any:
        if isinstance(self._inputs, Mapping):
            return function(**dict(zip(self._inputs, values, strict=True)))
        return function(*values)


class _Object(Tally):
    def __init__(self, metric: Any, inputs: Inputs, owner: str) -> None:
        super().__init__(copy.deepcopy(metric), inputs, owner)
        self._metric.reset()

    def add(self, batch: Batch, to_numpy: ToNumpy) -> None:
        self._call(self._metric.update, to_numpy(batch))

    def result(self) -> Any:
        return self._metric.compute()


class _Torch(_Object):
    def __init__(self, metric: Any, inputs: Inputs, owner: str) -> None:
        super().__init__(metric, inputs, owner)
        for part in self._metric.modules():  # it is given all ranks' samples already
            part.distributed_available_fn = lambda: False

    def add(self, batch: Batch, to_numpy: ToNumpy) -> None:
        import numpy as np

        torch = sys.modules["torch"]

        def native(leaf: Any) -> Any:
            leaf = leaf if isinstance(leaf, torch.Tensor) else to_numpy(leaf)
            return torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        batch = map_batch(native, batch)
        if isinstance(batch[0], torch.Tensor):
            self._metric.to(batch[0].device)
        self._call(self._metric.update, batch)

    def result(self) -> Any:
        return map_batch(lambda it: it.tolist() if hasattr(it, "tolist") else it, super().result())


class _Paddle(_Object):
    def add(self, batch: Batch, to_numpy: ToNumpy) -> None:
        paddle = sys.modules["paddle"]
        computed = self._call(self._metric.compute, list(map(paddle.to_tensor, to_numpy(batch))))
        parts = computed if isinstance(computed, list | tuple) else [computed]
        self._metric.update(*(it.numpy() if hasattr(it, "numpy") else it for it in parts))

    def result(self) -> Any:
        result = self._metric.accumulate()
        return (
            dict(zip(self._metric.name(), result, strict=True)) if type(result) is list else result
        )


class _Flax(_Object):
    """Its `update` takes keywords only."""

    def __init__(self, metric: Any, inputs: Inputs, owner: str) -> None:
        parameters = signature(metric.update).parameters.values()
        wanted = [
            it.name for it in parameters if it.kind is it.KEYWORD_ONLY and it.default is it.empty
        ]
        wanted = wanted or ([metric.argname] if hasattr(metric, "argname") else [])
        if not isinstance(inputs, Mapping):
            is_in_order = len(wanted) == len(inputs) and set(wanted) != set(inputs)
            inputs = dict(zip(wanted if is_in_order else inputs, inputs, strict=True))
        super().__init__(metric, inputs, owner)

    def add(self, batch: Batch, to_numpy: ToNumpy) -> None:
        jnp = sys.modules["jax.numpy"]
        self._call(self._metric.update, list(map(jnp.asarray, to_numpy(batch))))


def tally_for(metric: Any, inputs: Inputs, owner: str, padding: int | None) -> Tally:
    packages = {kind.__module__.partition(".")[0] for kind in type(metric).__mro__}
    if isinstance(metric, type):
        raise ConfigError(f"{owner}'s metric is a class. Write {metric.__name__}(...).")
    if hasattr(metric, "update") and hasattr(metric, "reset"):
        kinds = {"torchmetrics": _Torch, "paddle": _Paddle, "flax": _Flax}
        return next((kinds[it] for it in kinds if it in packages), _Object)(metric, inputs, owner)
    if not callable(metric):
        raise ConfigError(
            f"{owner}'s metric must be a function or a metric object, not {metric!r}."
        )
    return Tally(metric, inputs, owner, padding)
