"""Counting the FLOPs of training from one forward pass, by the rule of `Engine.flop_counter`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hookcore import UnsupportedError
from hookcore._data.batches import leaves
from hookcore.backends.torch import _private

# Where each has its two factors among its arguments.
_MATRICES = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "_scaled_mm": 0, "_int_mm": 0}
_MATRICES |= {"addmm": 1, "baddbmm": 1, "addbmm": 1}
_VECTORS = {"mv": 0, "dot": 0, "vdot": 0, "addmv": 1}
_KNOWN_LIBRARIES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")
_NOT_COUNTABLE = ("rnn", "_trilinear", "attention", "sparse_addmm", "conv_tbc")


class _NeedsActivationsError(RuntimeError):
    pass


def count(loss: Callable[[], Any], model: Any) -> float:
    """No backward pass follows, so no activation is kept, unless the loss takes a gradient
    itself, as for a gradient penalty."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(_nothing, _not_kept):
            return _count(loss, model)
    except RuntimeError as error:  # torch.func allows no such hooks
        if not (isinstance(error, _NeedsActivationsError) or "saved tensor hooks" in str(error)):
            raise
    return _count(loss, model)


def _count(loss: Callable[[], Any], model: Any) -> float:
    counter = _Counter(model)
    with ExitStack() as scope:
        scope.enter_context(torch.enable_grad())
        # Each thread numbers its own nodes.
        scope.enter_context(torch.autograd.set_multithreading_enabled(False))
        scope.enter_context(torch.compiler.set_stance("force_eager"))
        scope.enter_context(_without_fused_recurrence())
        if hasattr(model, "no_sync"):
            scope.enter_context(model.no_sync())
        scope.enter_context(_private.seeing_operators(counter.run))
        nodes = _private.numbers_of_nodes_behind(loss())
    return float(counter.forward + sum(counter.backward[it] for it in nodes))


def _nothing(tensor: Any) -> Any:
    return None


def _not_kept(nothing: None) -> Any:
    raise _NeedsActivationsError


@contextmanager
def _without_fused_recurrence() -> Iterator[None]:
    fusing: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    libraries = {it: it.enabled for it in fusing}
    try:
        for library in libraries:
            library.enabled = False
        yield
    finally:
        for library, was_enabled in libraries.items():
            library.enabled = was_enabled


class _Counter:
    def __init__(self, model: torch.nn.Module) -> None:
        self.forward = 0
        self.backward: Counter[int] = Counter()
        """By the number of autograd's node, for only those behind the loss will run."""
        self._weights = {it.data_ptr() for it in model.parameters()}
        self._within_functions = WeakIdKeyDictionary()
        """Tensors that will get a gradient, though autograd does not see them being made, as in
        reentrant activation checkpointing."""

    def _learns(self, value: Any) -> bool:
        return torch.is_tensor(value) and (value.requires_grad or value in self._within_functions)

    def run(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        library, _, name = operator.name().partition("::")
        name = name.partition(".")[0]
        if name.endswith("_") and arguments[0].data_ptr() in self._weights:
            return arguments[0]  # as for an embedding's max_norm: counting changes no weight
        result, name = operator(*arguments, **options), name.removesuffix("_")
        is_hidden = _private.is_within_an_autograd_function()
        has_backward = is_hidden or torch.is_grad_enabled()
        learn = [has_backward and self._learns(it) for it in arguments[:3]]
        forward = _flops(library, name, arguments, result, [False] * 3)
        self.forward += forward
        if forward and any(learn):
            both = _flops(library, name, arguments, result, learn)
            self.backward[_private.number_of_latest_node()] += both - forward
        if is_hidden and name != "detach" and any(map(self._learns, leaves(arguments))):
            for it in filter(torch.is_tensor, leaves(result)):
                self._within_functions[it] = True
        return result


def _flops(library: str, name: str, arguments: Any, result: Any, learn: list[bool]) -> int:
    """`learn` says which of the first arguments need a gradient."""
    if (at := (_MATRICES | _VECTORS).get(name)) is not None:
        columns = arguments[at + 1].shape[-1] if name in _MATRICES else 1
        return int(2 * arguments[at].numel() * columns * (1 + learn[at] + learn[at + 1]))
    if name in ("convolution", "_convolution"):
        image, kernel, is_transposed = arguments[0], arguments[1], arguments[6]
        products = (image if is_transposed else result).numel() * math.prod(kernel.shape[1:])
        return int(2 * products * (1 + learn[0] + learn[1]))
    if name.startswith("_scaled_dot_product"):
        query, key, value = arguments[:3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        matching = query.shape[-1] * (1 + learn[0] + learn[1])
        mixing = value.shape[-1] * (1 + (learn[0] or learn[1]) + learn[2])
        return int(2 * scores * (matching + mixing))
    if library not in _KNOWN_LIBRARIES or any(it in name for it in _NOT_COUNTABLE):
        raise UnsupportedError(f"The FLOPs of the operator {library}::{name} are not known.")
    return 0
