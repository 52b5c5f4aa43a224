"""Which layers stay in evaluation mode when training starts.

A layer may be in that mode by the user's choice, or because loading or an earlier evaluation has
left it so. Nothing records which, so it is read from where the layer stands.
"""

from collections.abc import Callable, Iterator
from typing import Any


class ModeSurvey:
    """Make it before `root.train()` is called."""

    def __init__(self, root: Any, is_trainable: Callable[[Any], bool]) -> None:
        self._is_trainable = is_trainable
        self.kept: list[Any] = []
        """The layers, each with all that it holds, that are to stay in evaluation mode."""
        self.doubtful: list[Any] = []
        """Those that train although the user may have meant otherwise."""
        self._visit(root, is_left_over=True)

    def _visit(self, layer: Any, *, is_left_over: bool) -> None:
        inside = list(_layers(layer))
        if any(it.training for it in inside):
            if not layer.training:  # an adapter has been put into a loaded model
                self._keep_statistics([layer], of_frozen_only=True)
            for child in layer.children():
                is_adapted = hasattr(layer, "peft_config") and _is_loadable(child)
                self._visit(child, is_left_over=not layer.training or is_adapted)
        elif is_left_over or (self._trains(layer) and any(map(_is_loadable, inside))):
            self._keep_statistics(inside, of_frozen_only=True)
        elif len(inside) == 1 or not self._trains(layer) or not any(map(_drops, inside)):
            self.kept.append(layer)
        else:
            self._keep_statistics(inside, of_frozen_only=False)
            self.doubtful.append(layer)

    def _keep_statistics(self, layers: list[Any], *, of_frozen_only: bool) -> None:
        for layer in filter(_has_statistics, layers):
            is_frozen = bool(list(layer.parameters())) and not self._trains(layer)
            if is_frozen or not of_frozen_only:
                self.kept.append(layer)

    def _trains(self, layer: Any) -> bool:
        return any(map(self._is_trainable, layer.parameters()))


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for child in layer.children():
        yield from _layers(child)


def _is_loadable(layer: Any) -> bool:
    """Such classes come from their files in evaluation mode."""
    return hasattr(type(layer), "from_pretrained")


def _has_statistics(layer: Any) -> bool:
    return any(getattr(layer, it, None) is not None for it in ("running_mean", "_mean"))


def _drops(layer: Any) -> bool:
    rate = getattr(layer, "dropout", None)
    return "Drop" in type(layer).__name__ or (isinstance(rate, float) and rate > 0)
