"""Every use of Paddle's private API. A test in tests/backends pins each."""

import functools
import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper
from paddle.distributed.fleet.recompute.recompute import RecomputeFunction
from paddle.jit.dy2static.program_translator import ProgramTranslator

from hookcore._contracts.arguments import signature
from hookcore.hosts import patched


def wrapped_layer(model: Any) -> Any:
    return model._layers


def momentum_of(layer: Any) -> float | None:
    """The share of its running statistics that a call leaves in place; None if it has none."""
    return getattr(layer, "_momentum", None) if hasattr(layer, "_variance") else None


def set_momentum(layer: Any, momentum: float) -> None:
    layer._momentum = momentum


def optimizer_parameters(optimizer: Any) -> list[Any]:
    held = optimizer._param_groups or []
    return [it for item in held for it in (item["params"] if isinstance(item, dict) else [item])]


def owned_scheduler(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def optimizer_slots(optimizer: Any, parameter: Any) -> dict[str, Any]:
    """The optimizer's tensors for one parameter, by the kind of each.

    Its own `state_dict` names them with process-wide counters, so they would not load, or
    would silently be swapped, in a model that is built a second time or in another order.
    """
    master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
    owner = parameter if master is None else master
    slots = {
        kind: by_name[owner.name]
        for kind, by_name in optimizer._accumulators.items()
        if owner.name in by_name
    }
    return slots if master is None else {**slots, "master weight": master}


def create_optimizer_slots(optimizer: Any, parameters: list[Any]) -> None:
    """Make the tensors that the optimizer would make at its first step."""
    if getattr(optimizer, "helper", None) is None:
        optimizer.helper = LayerHelper(type(optimizer).__name__)
    with paddle.no_grad():
        optimizer._create_accumulators(
            paddle.base.default_main_program().global_block(), parameters
        )


def forget_optimizer_slots(optimizer: Any) -> None:
    """Return to the state before the first step."""
    for name in ("_accumulators", "_accumulators_holder", "_master_weights"):
        getattr(optimizer, name, {}).clear()
    getattr(optimizer, "_already_create_accumulator", set()).clear()


def keeps_all_in_slots(optimizer: Any) -> bool:
    is_stock = type(optimizer).__module__.startswith("paddle.optimizer.")
    return is_stock and not isinstance(optimizer, paddle.optimizer.LBFGS)


@functools.cache
def _base_attributes() -> frozenset[str]:
    with paddle.utils.unique_name.guard():
        plain = paddle.optimizer.Adam(parameters=[paddle.zeros([1])])
    return frozenset(vars(plain)) | {"helper"}


def is_base_attribute(holder: Any, name: str, value: Any) -> bool:
    """Whether it is one of those that hold the slots, the rate or Paddle's own bookkeeping."""
    return isinstance(holder, paddle.optimizer.Optimizer) and name in _base_attributes()


def options_of(optimizer: Any) -> dict[str, Any]:
    """Its numeric options, under the names that they have in its constructor."""
    held = {name.lstrip("_"): it for name, it in vars(optimizer).items()}
    decay = held.get("regularization")
    found = {
        **{name: held.get(name) for name in signature(type(optimizer)).parameters},
        "grad_clip": getattr(held.get("grad_clip"), "clip_norm", 0.0),
        "weight_decay": held.get("regularization_coeff")
        or getattr(decay, "_coeff", decay)
        or held.get("weight_decay")
        or 0.0,
    }
    found.pop("learning_rate", None)
    return {name: it for name, it in found.items() if type(it) in (bool, int, float)}


def rendezvous_store() -> Any:
    return paddle.base.core.create_or_get_global_tcp_store()


def set_tracer_mode(*, training: bool) -> None:
    tracer = paddle.base.framework._dygraph_tracer()
    tracer.train_mode() if training else tracer.eval_mode()


def generator_state_to_plain(state: Any) -> tuple[Any, ...]:
    *head, engine = state.__getstate__()
    return (*head, bytes(engine))


def generator_state_from_plain(plain: tuple[Any, ...]) -> Any:
    *head, engine = plain
    kind = paddle.base.core.GeneratorState
    state = kind.__new__(kind)
    state.__setstate__((*head, list(engine)))
    return state


def next_draw_on_cpu() -> Callable[[], int]:
    """Drawn from a copy. Reading the state itself would print its 312 words as text."""
    real, copy = paddle.base.core.default_cpu_generator(), paddle.base.core.Generator()

    def peek() -> int:
        copy.set_state(real.get_state())
        return int(copy.random())

    return peek


def collate_function(loader: Any) -> Any:
    from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

    return loader.collate_fn or (
        default_collate_fn if loader.auto_collate_batch else default_convert_fn
    )


def squared_norm(tensor: Any) -> Any:
    """One fused kernel, which Paddle's own clipping uses."""
    return paddle._C_ops.squared_l2_norm(tensor)


def entries_of(gradient: Any) -> Any:
    """A dense tensor with the same norm. A sparse gradient may name a row more than once."""
    if not gradient.is_selected_rows():
        return gradient
    merged = paddle._C_ops.merge_selected_rows(gradient)
    return paddle._legacy_C_ops.get_tensor_from_selected_rows(merged)


def is_sparse_embedding(layer: Any) -> bool:
    return isinstance(layer, paddle.nn.Embedding) and bool(layer._sparse)


def holding(layer: Any, tensors: list[Any]) -> Any:
    """`layer` with `tensors` as its parameters. An optimizer also takes plain tensors."""
    for at, tensor in enumerate(tensors):
        if not hasattr(tensor, "trainable"):
            tensor.trainable = True
        layer._parameters[str(at)] = tensor
    return layer


def after_accumulation(parameter: Any, call: Callable[[], None]) -> None:
    """The place in the backward pass at which DataParallel learns of a gradient."""
    parameter._register_backward_hook(call)


def keep_reducer_alive(wrapper: Any, parameters: list[Any]) -> None:
    """A reducer never takes its hooks off the parameters, and they point at its memory."""
    for parameter in parameters:
        weakref.finalize(parameter, id, wrapper._reducer).atexit = False


def has_memory(tensor: Any) -> bool:
    """A recurrent layer has a buffer for its dropout, which only cuDNN's kernel ever fills."""
    return bool(tensor._is_initialized())


def averaged_by(wrapper: Any) -> list[Any]:
    """What a DataParallel certainly averages. It shows only how many were trainable when it was
    built, so after a change none is certain; averaging a gradient twice does no harm."""
    own = [it for it in wrapper.parameters() if it.trainable and not getattr(it, "no_sync", False)]
    return own if sum(map(len, getattr(wrapper, "group_indices", ()))) == len(own) else []


# Counting FLOPs

_FACTORS = (("x", "input"), ("y", "other", "mat2", "tensor"), ("transpose_x",))


@contextmanager
def seeing_operators(
    names: re.Pattern[str], run: Callable[[str, list[Any], Callable[[], Any]], Any]
) -> Iterator[None]:
    """This thread's calls of these operators go to `run(name, arguments, call)`.

    Paddle has no hook for that. Each is a function of `_C_ops`, which other modules import too.
    """
    thread = threading.get_ident()

    def seen(name: str, operator: Any, order: int = 1) -> Any:
        def call(*given: Any, **named: Any) -> Any:
            own = functools.partial(operator, *given, **named)
            if threading.get_ident() != thread:
                return own()
            by_name = (named[it] for aliases in _FACTORS for it in aliases if it in named)
            return run(name, [*given[::order], *by_name], own)

        return call

    replacements = {
        id(it): seen(prefix + name, it)
        for prefix, module in (("legacy ", paddle._legacy_C_ops), ("", paddle._C_ops))
        for name, it in vars(module).items()
        if names.search(name)
    }
    with ExitStack() as scope:
        # By their true type: a library of cffi only claims to be a module.
        for module in [it for it in list(sys.modules.values()) if issubclass(type(it), ModuleType)]:
            held = object.__getattribute__(module, "__dict__")  # which loads no lazy module
            for name in [k for k, it in list(held.items()) if id(it) in replacements]:
                scope.callback(held.__setitem__, name, held[name])
                held[name] = replacements[id(held[name])]
        for name in ("run_partial_grad", "run_backward"):  # whose products no Python code sees
            eager = paddle.base.core.eager
            scope.enter_context(patched(eager, name, seen("paddle.grad", getattr(eager, name))))
        for name, order in (("__matmul__", 1), ("__rmatmul__", -1)):
            replacement = seen("matmul", getattr(paddle.Tensor, name), order)
            scope.enter_context(patched(paddle.Tensor, name, replacement))
        yield


@contextmanager
def operator_by_operator(model: Any) -> Iterator[None]:
    """Without static programs, recomputation and the fused kernel of recurrent layers."""

    def without_recomputing(function: Any, *arguments: Any) -> Any:
        inputs = arguments[4:]  # the others are options
        learns = any(paddle.is_tensor(it) and not it.stop_gradient for it in inputs)
        with paddle.set_grad_enabled(learns and paddle.is_grad_enabled()):
            return function(*inputs)

    with ExitStack() as scope:
        scope.enter_context(patched(ProgramTranslator(), "enable_to_static", False))
        scope.enter_context(patched(RecomputeFunction, "apply", without_recomputing))
        for layer in model.sublayers(include_self=True):
            if hasattr(layer, "could_use_cudnn"):
                scope.enter_context(patched(layer, "could_use_cudnn", False))
        yield


def enclosing_py_layer() -> str | None:
    """The `PyLayer` whose `forward` is running, if any."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, paddle.autograd.PyLayerContext):
                return code.co_qualname.split(".")[-2:][0]
    return None


def node_of_product(output: Any) -> Any:
    """Autograd's node for the product that has given `output`. `linear` adds its bias after it."""
    node = output.grad_fn
    return node.next_functions[0] if node and node.name() == "AddGradNode" else node


def nodes_behind(loss: Any) -> dict[int, str]:
    """The kinds of the nodes that a backward pass would run, by their address."""
    found: dict[int, str] = {}
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node.node_ptr() not in found:
            found[node.node_ptr()] = node.name()
            waiting += node.next_functions
    return found
