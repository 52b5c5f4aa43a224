"""The model's tensors, modes and moving average."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from hookcore import ConfigError
from hookcore._data.batches import fingerprint
from hookcore._eager.average import EagerAverage
from hookcore._eager.model import EagerWeights
from hookcore.backends.torch import _pretrained, _private, _quantized
from hookcore.backends.torch._distributed.sharding import is_sharded, local
from hookcore.backends.torch._distributed.shards import Unread
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.engine import Average


class TorchWeights(EagerWeights):
    _tensors: TorchTensors

    def __init__(self, model: torch.nn.Module, tensors: TorchTensors) -> None:
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise ConfigError(
                "The model has lazy layers whose shapes are unknown. Call it on one batch before "
                "you build the optimizer and the trainer."
            )
        self.is_sharded = any(map(is_sharded, model.parameters()))
        places = {it.device for it in model.parameters()}
        if not self.is_sharded and len(places) <= 1:  # otherwise the user has placed it
            model.to(tensors.device)
        root = _private.uncompiled(model)
        self.wrapper = root if isinstance(root, DistributedDataParallel) else None
        while isinstance(root, DistributedDataParallel | DataParallel):
            root = _private.uncompiled(root.module)
        self.root: torch.nn.Module = root
        saved = root.state_dict()
        self._saved_buffers = [name for name, _ in root.named_buffers() if name in saved]
        super().__init__(model, tensors)

    def _state(self) -> dict[str, Any]:
        found = {}
        for name, value in self.root.state_dict().items():
            plain = _private.without_compile_prefix(name)
            if _quantized.is_quantized(plain, value):
                found.update(_quantized.as_tensors(plain, value))
            else:
                found[plain] = value
        return found

    def _load_state(self, values: Mapping[str, Any]) -> None:
        state, shaped_like = self.root.state_dict(), self._tensors.shaped_like
        for name, current in state.items():
            plain = _private.without_compile_prefix(name)
            if _quantized.is_quantized(plain, current):
                state[name] = _quantized.with_tensors(plain, current, values, shaped_like)
            elif plain in values:
                is_tensor = isinstance(current, torch.Tensor)
                state[name] = shaped_like(values[plain], current) if is_tensor else values[plain]
        self.root.load_state_dict(state)

    def tensors(self) -> dict[str, Any]:
        return {name: it for name, it in self._state().items() if isinstance(it, torch.Tensor)}

    def load(self, values: Mapping[str, Any]) -> None:
        self._reshard()
        if unread := {name: it for name, it in values.items() if isinstance(it, Unread)}:
            live = self.tensors()
            next(iter(unread.values())).shards.fill({name: live[name] for name in unread})
        else:
            self._load_state(values)

    def renamed(
        self, weights: dict[str, Any], folder_name: str, adapter_config: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Collection[str]]:
        return _pretrained.renamed(self.root, self.tensors(), weights, folder_name, adapter_config)

    def copy_from_main(self) -> None:
        if not self.is_sharded and self.wrapper is None:
            _private.broadcast_all([it.detach() for it in self.tensors().values()])

    def extra_state(self) -> dict[str, Any]:
        return {name: it for name, it in self._state().items() if not isinstance(it, torch.Tensor)}

    def extra_state_checksums(self) -> dict[str, int | None]:
        return {name: fingerprint(it, self._tensors) for name, it in self.extra_state().items()}

    def load_beside_weights(self, extra_state: Mapping[str, Any]) -> None:
        self.load_extra_state({k: extra_state[k] for k in self.extra_state() if k in extra_state})

    def load_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            self._load_state(state)

    def parameters(self) -> dict[str, Any]:
        named = self.root.named_parameters()
        return {_private.without_compile_prefix(name): value for name, value in named}

    def named_parameters(self) -> dict[str, Any]:
        # By the `state_dict`, since a wrapper may take itself out of the names there.
        named = self.root.state_dict(keep_vars=True).items()
        plain = _private.without_compile_prefix
        return {plain(name): it for name, it in named if isinstance(it, torch.nn.Parameter)}

    def parameter_names(self) -> set[str]:
        return set(self.named_parameters())

    def freeze(self, parameter: Any, is_frozen: bool) -> None:
        if not is_frozen and not (parameter.is_floating_point() or parameter.is_complex()):
            raise ConfigError(f"A parameter of the type {parameter.dtype} cannot be trained.")
        if is_frozen and self.wrapper is not None and not self.wrapper.find_unused_parameters:
            raise ConfigError(
                "Your DistributedDataParallel would wait for ever for a frozen parameter's "
                "gradient. Give the trainer the plain model, or set find_unused_parameters=True."
            )
        super().freeze(parameter, is_frozen)

    def named_modules(self) -> dict[str, Any]:
        plain = _private.without_compile_prefix
        return {plain(f"{name}.")[:-1]: it for name, it in self.root.named_modules()}

    def layers(self) -> Mapping[str, Any]:
        # A wrapper comes before the layer that it holds, which then takes its place.
        return {_private.without_wrappers(name): it for name, it in self.named_modules().items()}

    def has_own_modes(self) -> bool:
        return any(type(it).train is not torch.nn.Module.train for it in self.modules())

    def replace_buffer(self, name: str, value: Any) -> None:
        parent, _, own = name.rpartition(".")
        module = _private.uncompiled(self.root.get_submodule(parent))
        if isinstance(value, Unread):
            value = torch.empty(value.shape, dtype=value.dtype)  # `load` fills it
        if value is not None:
            value = value.to(self._tensors.device, copy=True)
        if own in vars(module):  # a plain None until the first batch
            delattr(module, own)
        module.register_buffer(own, value)

    def buffers(self) -> dict[str, Any]:
        return dict(self.root.named_buffers())

    def derived_buffers(self) -> set[str]:
        """Those of parametrizations and of quantization too, and sparse ones."""
        packages = ("torch.ao.", "torch.nn.utils.parametrizations")
        layers = {k for k, it in self.layers().items() if type(it).__module__.startswith(packages)}
        return super().derived_buffers() | {
            name
            for name, it in self.tensors().items()
            if it.layout != torch.strided
            or (name.rpartition(".")[0] in layers and ".running_" not in f".{name}")
        }

    def modules(self) -> Iterable[Any]:
        return self.model.modules()  # type: ignore[no-any-return]

    def without_gradients(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        wrapper = self.wrapper
        broadcasts = wrapper is not None and wrapper.broadcast_buffers
        try:
            if wrapper is not None:  # ranks evaluate different numbers of batches
                wrapper.broadcast_buffers = False
            with super().evaluating():
                yield
        finally:
            if wrapper is not None:
                wrapper.broadcast_buffers = broadcasts
            self._reshard()

    def _normalisations(self) -> list[Any]:
        return [it for it in self.modules() if getattr(it, "running_mean", None) is not None]

    def has_statistics(self) -> bool:
        return bool(self._normalisations())

    @contextmanager
    def averaging_statistics(self) -> Iterator[None]:
        calls: Counter[Any] = Counter()

        def count(layer: Any, _: Any) -> None:
            if not calls[layer] and hasattr(layer, "reset_running_stats"):
                layer.reset_running_stats()
            calls[layer] += 1
            layer.momentum = 1 / calls[layer]

        with ExitStack() as undo:
            for layer in self._normalisations():
                if layer.training and hasattr(layer, "momentum"):
                    undo.callback(setattr, layer, "momentum", layer.momentum)
                    undo.enter_context(layer.register_forward_pre_hook(count))
            yield

    def agree_on_buffers(self) -> None:
        if self._saved_buffers:  # looked up anew, since a forward pass may replace one
            buffers = map(self.root.get_buffer, self._saved_buffers)
            if plain := [it for it in buffers if not is_sharded(it)]:
                _private.broadcast_all(plain)

    def average(self, *, include_buffers: bool) -> Average:
        return _TorchAverage(self, self._tensors, include_buffers)

    @property
    def forward_communicates(self) -> bool:
        return self.is_sharded

    def sharded_modules(self) -> list[Any]:
        return [
            module for module in self.modules() if hasattr(module, "set_requires_gradient_sync")
        ]

    def _reshard(self) -> None:
        """A forward pass with no backward pass leaves the root's parameters gathered."""
        for module in self.sharded_modules() if self.is_sharded else ():
            module.reshard()


class _TorchAverage(EagerAverage):
    def __init__(self, weights: TorchWeights, tensors: TorchTensors, include_buffers: bool) -> None:
        super().__init__(weights, tensors, include_buffers)
        self._is_sharded = weights.is_sharded

    def to_float32(self, tensor: Any) -> Any:
        return tensor if tensor.dtype == torch.float64 else tensor.float()

    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> None:
        if self._is_sharded:
            averages, weights = list(map(local, averages)), list(map(local, weights))
        if self.widens:
            weights = [it.to(average.dtype) for it, average in zip(weights, averages, strict=True)]
        if averages:
            with torch.no_grad():
                _private.lerp_all_(averages, weights, 1 - decay)
