"""Counting the FLOPs of training from one forward pass, by the rule of `Engine.flop_counter`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import paddle

from hookcore import UnsupportedError
from hookcore.backends.paddle import _private
from hookcore.hosts import patched

# Where each has its two factors among its arguments.
_MATRICES = dict.fromkeys(("matmul", "linear", "linear_v2", "bmm", "mv", "dot"), 0)
_MATRICES |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), 1)
_CONVOLUTIONS = re.compile(r"(depthwise_)?conv[23]d(_transpose)?(_bias)?")
_ATTENTION = ("flash_attn", "flash_attn_v3", "memory_efficient_attention")
# Every operator that may multiply matrices. Those without a rule above are refused.
_WITH_PRODUCTS = re.compile(
    r"matmul|mm_?$|gemm|^m(v|ul)$|dot|conv|einsum|^rnn|lstm|gru|attn|attention|transformer"
    r"|(?<!quantize_)linear(_v2)?$|(^|_)fc|feedforward|hsigmoid|spectral_norm|correlation"
    r"|run_program|custom_op"
)
_LARGE_AND_CONSTANT = (paddle.nn.Linear, paddle.nn.Conv1D, paddle.nn.Conv2D, paddle.nn.Conv3D)


def count(loss: Callable[[], Any], model: Any) -> float:
    counter = _Counter()
    with ExitStack() as scope:
        scope.enter_context(_keeping_parameters(model))
        scope.enter_context(paddle.enable_grad())
        scope.enter_context(_keeping_no_activations())
        scope.enter_context(_private.operator_by_operator(model))
        if hasattr(model, "no_sync"):
            scope.enter_context(model.no_sync())
        scope.enter_context(_private.seeing_operators(_WITH_PRODUCTS, counter.run))
        nodes = _private.nodes_behind(loss())
    for key, kind in nodes.items():
        # It was called through a reference that was taken beforehand.
        if kind.startswith(("Matmul", "Bmm", "Dot")) and key not in counter.backward:
            raise _unknown(kind.partition("Grad")[0].lower())
    return float(counter.forward + sum(it for k, (it, _) in counter.backward.items() if k in nodes))


@contextmanager
def _keeping_no_activations() -> Iterator[None]:
    """No backward pass follows. Paddle allows one pair of hooks, so the model's own are idle."""
    hooks = paddle.autograd.saved_tensors_hooks
    with ExitStack() as scope:
        with suppress(ValueError):  # the script has a pair around all of its training
            scope.enter_context(hooks(_nothing, _nothing))
        with patched(hooks, "__enter__", _nothing), patched(hooks, "__exit__", _nothing):
            yield


def _nothing(*arguments: Any) -> Any:
    return None


def _unknown(operator: str) -> UnsupportedError:
    return UnsupportedError(f"The FLOPs of the operator {operator} are not known.")


@contextmanager
def _keeping_parameters(model: Any) -> Iterator[None]:
    """Layers change some in their forward pass: a quantizer's scale, rows under `max_norm`."""
    layers = [it for it in model.sublayers(True) if not isinstance(it, _LARGE_AND_CONSTANT)]
    own = [it for layer in layers for it in layer.parameters(include_sublayers=False)]
    copies = [(it, it.detach().clone()) for it in own if _private.has_memory(it)]
    try:
        yield
    finally:
        for parameter, copy in copies:
            paddle.assign(copy, parameter.detach())


class _Counter:
    def __init__(self) -> None:
        self.forward = 0
        self.backward: dict[int, tuple[int, Any]] = {}
        """By the address of autograd's node, for only those behind the loss will run. The node
        is held, so that no other gets its address."""

    def run(self, name: str, arguments: list[Any], call: Callable[[], Any]) -> Any:
        is_known = name in (*_MATRICES, *_ATTENTION, "einsum") or _CONVOLUTIONS.fullmatch(name)
        if not is_known:
            raise _unknown(name)
        if not paddle.is_grad_enabled() and (layer := _private.enclosing_py_layer()):
            raise _unknown(layer)
        inputs = arguments[0] if name == "einsum" else arguments[_MATRICES.get(name, 0) :]
        learn = [paddle.is_tensor(it) and not it.stop_gradient for it in inputs[:3]]
        result = call()
        output = result if paddle.is_tensor(result) else result[0]
        forward = _flops(name, arguments, output, [False] * 3)
        self.forward += forward
        if node := _private.node_of_product(output):
            backward = _flops(name, arguments, output, learn) - forward
            self.backward[node.node_ptr()] = backward, node
        return result


def _flops(name: str, arguments: list[Any], output: Any, learn: list[bool]) -> int:
    """`learn` says which of the factors need a gradient."""
    if name in _ATTENTION:
        query, key, value = arguments[:3]
        scores = math.prod(query.shape[:-1]) * key.shape[-3]
        matching = query.shape[-1] * (1 + learn[0] + learn[1])
        mixing = value.shape[-1] * (1 + (learn[0] or learn[1]) + learn[2])
        return int(2 * scores * (matching + mixing))
    if name == "einsum":
        products = _of_einsum(*arguments[:2])
    elif name in _MATRICES:
        left = arguments[_MATRICES[name]]
        is_turned = name == "matmul" and left.ndim > 1 and any(arguments[2:3])
        products = math.prod(output.shape) * math.prod(left.shape[-1 - is_turned :][:1])
    else:
        image, kernel = arguments[:2]
        places = image if "transpose" in name else output
        products = math.prod(places.shape) * math.prod(kernel.shape[1:])
    return int(2 * products * (1 + sum(learn[:2])))


def _of_einsum(operands: list[Any], equation: str) -> int:
    """Paddle has split it into pairs. An axis that only one of them has is summed beforehand."""
    given, _, kept = equation.partition("->")
    sizes: dict[str, int] = {}
    each = []
    for labels, operand in zip(given.split(","), operands, strict=True):
        unnamed = "".join(map(str, range(operand.ndim - len(labels.replace("...", "")))))
        each.append(own := labels.replace("...", unnamed[::-1]))
        kept += unnamed
        sizes |= {k: max(it, sizes.get(k, 1)) for k, it in zip(own, operand.shape, strict=True)}
    summed = set(each[0]) & set(each[1]) - set(kept) if each[1:] else set()
    return math.prod(sizes[it] for it in summed | set(kept)) if summed else 0
