"""An optimizer's state by parameter name, so that it does not depend on their order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from hookcore import CheckpointError
from hookcore._eager.attributes import Attributes
from hookcore._eager.given_text import with_given_text, without_given_text
from hookcore.backends.torch import _private
from hookcore.backends.torch._distributed.sharding import like
from hookcore.backends.torch._tensors import TorchTensors

_NOT_SETTINGS = ("params", "param_names", "lr")
_NOT_STATE = ("defaults", "accelerator_state", "gradient_state")
"""The last two are what accelerate knows of the whole process."""

_STATE_FOR: dict[tuple[type, str], str] = {
    (torch.optim.Adam, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.AdamW, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.RMSprop, "momentum"): "momentum_buffer",
    (torch.optim.RMSprop, "centered"): "grad_avg",
}
"""What these settings need, and the optimizer makes only in its first step."""


def is_optimizer(thing: Any) -> bool:
    """Wrappers often have the methods without the base class."""
    needed = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
    return not isinstance(thing, type) and all(hasattr(thing, it) for it in needed)


def _family(optimizer: Any) -> list[Any]:
    """`optimizer`, and those that it wraps."""
    found = [optimizer]
    for member in found:
        found += [it for it in vars(member).values() if is_optimizer(it) and it not in found]
    return found


class OptimizerState:
    """`by_name` gives the model's parameters, and the optimizer's others."""

    def __init__(
        self, optimizer: Any, tensors: TorchTensors, by_name: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._optimizer, self._by_name = optimizer, by_name
        self._is_stock = type(optimizer).__module__.startswith("torch.optim.")
        self._first_groups = self._grouped()
        self._covered: set[int] = set()
        self._attributes = None
        if not self._is_stock:
            self._native()
            self._attributes = Attributes(optimizer, tensors, by_name, self._is_covered)

    def _grouped(self) -> list[list[str]]:
        names = {id(it): name for name, it in self._by_name().items()}
        return [[names[id(it)] for it in group["params"]] for group in self._optimizer.param_groups]

    def _native(self) -> dict[str, Any]:
        """Its own `state_dict`; empty if that is of a kind whose keys only it can read."""
        native = dict(self._optimizer.state_dict())
        native = native if {"state", "param_groups"} <= native.keys() else {}
        self._covered = set(map(id, native.get("state", {}).values()))
        return native

    def _is_covered(self, holder: Any, name: str, value: Any) -> bool:
        if name == "state" and isinstance(value, dict):
            return bool(value) and self._covered.issuperset(map(id, value.values()))
        groups = self._optimizer.param_groups
        is_alike = name == "param_groups" and list(map(id, value)) == list(map(id, groups))
        return is_alike or name in _NOT_STATE or name.endswith("_hooks")

    def save(self) -> dict[str, Any]:
        native, grouped = self._native(), self._grouped()
        flat = [name for group in grouped for name in group]
        state, groups = native.pop("state", None), native.pop("param_groups", None)
        groups = self._optimizer.param_groups if groups is None else groups
        by_name = self._by_name()
        return {
            "state": state
            and {flat[k] if isinstance(k, int) else k: it for k, it in state.items()},
            "groups": [
                {**without_given_text(group, None), "params": own}
                for group, own in zip(groups, grouped, strict=True)
            ],
            "other": without_given_text(native, None),
            "groups at first": None if grouped == self._first_groups else self._first_groups,
            "types": sorted({str(by_name[name].dtype) for name in flat}),
            "attributes": self._attributes and self._attributes.state_dict(),
        }

    def _must_regroup(self, saved: dict[str, Any]) -> bool:
        """Whether training has changed the groups of an optimizer that was built like this one."""
        before, now = [group["params"] for group in saved["groups"]], self._grouped()
        if list(map(sorted, before)) == list(map(sorted, now)):
            return False
        first = saved.get("groups at first") or before
        is_known = self._by_name().keys() >= {name for group in before for name in group}
        if is_known and list(map(sorted, first)) == list(map(sorted, self._first_groups)):
            return True
        raise CheckpointError(
            f"Its parameter groups, of {list(map(len, before))} parameters, hold other parameters "
            f"than this one's, of {list(map(len, now))}."
        )

    def check(self, saved: dict[str, Any]) -> None:
        self._must_regroup(self._renamed(saved))

    def _renamed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """With this model's names, whose layers may be wrapped otherwise than the saved one's."""
        own = {_private.without_wrappers(name): name for name in self._by_name()}

        def renamed(name: Any) -> Any:
            return own.get(_private.without_wrappers(name), name) if isinstance(name, str) else name

        first, state = saved.get("groups at first"), saved["state"]
        return {
            **saved,
            "state": state and {renamed(name): it for name, it in state.items()},
            "groups": [
                {**it, "params": list(map(renamed, it["params"]))} for it in saved["groups"]
            ],
            "groups at first": first and [list(map(renamed, it)) for it in first],
        }

    def load(self, saved: dict[str, Any]) -> None:
        optimizer, by_name, saved = self._optimizer, self._by_name(), self._renamed(saved)
        if self._must_regroup(saved):
            held = optimizer.param_groups + [{} for _ in saved["groups"]]
            for group, own in zip(held, saved["groups"], strict=False):
                group["params"] = [by_name[name] for name in own["params"]]
            optimizer.param_groups[:] = held[: len(saved["groups"])]
        grouped = self._grouped()
        index = {name: at for at, name in enumerate(name for group in grouped for name in group)}
        groups = [
            {**with_given_text(group, now), "params": [index[name] for name in own]}
            for group, now, own in zip(
                saved["groups"], optimizer.param_groups, grouped, strict=True
            )
        ]
        if saved["state"] is None:
            for group, own in zip(optimizer.param_groups, groups, strict=True):
                _refill(group, own)
        else:
            state = {
                index.get(name, name): _placed(own, by_name[name]) if name in index else own
                for name, own in saved["state"].items()
            }
            types = sorted({str(by_name[name].dtype) for name in index})
            keeps_types = types == saved["types"] if "types" in saved else not self._is_stock
            other = saved["other"] and with_given_text(saved["other"], self._native())
            native = {**other, "state": state, "param_groups": groups}
            load_in_place(optimizer, native, keeps_types=keeps_types)
        if self._attributes and saved.get("attributes"):
            self._native()
            self._attributes.load_state_dict(saved["attributes"])

    def settings(self) -> dict[str, Any]:
        return {name: group[key] for name, (group, key) in self._settings().items()}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        for name, (group, key) in self._settings().items():
            group[key] = settings.get(name, group[key])
            if needed := group[key] and _STATE_FOR.get((type(self._optimizer), key)):
                for parameter in group["params"]:
                    if (state := self._optimizer.state.get(parameter)) and needed not in state:
                        state[needed] = torch.zeros_like(parameter)

    def _settings(self) -> dict[str, tuple[dict[str, Any], str]]:
        return {
            f"{key} in group {at}" if at else key: (group, key)
            for at, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key not in _NOT_SETTINGS and _is_plain(value)
        }


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(it) in (type(None), bool, int, float, str) for it in items)


def _placed(state: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    def is_per_element(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.ndim > 0

    return {key: like(it, parameter) if is_per_element(it) else it for key, it in state.items()}


def load_in_place(optimizer: Any, native: dict[str, Any], *, keeps_types: bool = True) -> None:
    """`load_state_dict`, which alone casts all state to the parameters' types and puts new
    groups in the place of those that wrappers and compiled code hold."""
    with _keeping_groups(_family(optimizer)):
        optimizer.load_state_dict(native)
    parameters = [it for group in optimizer.param_groups for it in group["params"]]
    for at in native["state"].keys() & range(len(parameters)) if keeps_types else ():
        for member in _family(optimizer):
            if loaded := getattr(member, "state", {}).get(parameters[at]):
                loaded.update(_uncast(loaded, native["state"][at]))


def _uncast(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _uncast(it, saved.get(key)) for key, it in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded


@contextmanager
def _keeping_groups(family: list[Any]) -> Iterator[None]:
    held = [(vars(it), vars(it).get("param_groups"), vars(it).get("state")) for it in family]
    yield
    for attributes, groups, state in held:
        if groups is not None and attributes["param_groups"] is not groups:
            for group, new in zip(groups, attributes["param_groups"], strict=True):
                _refill(group, dict(new))
            attributes["param_groups"] = groups
        if isinstance(state, dict) and attributes["state"] is not state:
            new = dict(attributes["state"])
            state.clear()
            state.update(new)
            attributes["state"] = state


def _refill(group: dict[str, Any], new: dict[str, Any]) -> None:
    for key, value in new.items():
        if isinstance(group.get(key), torch.Tensor) and isinstance(value, torch.Tensor | float):
            group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
        elif key != "params":
            group[key] = value


class RegisteredOptimizer:
    """For `register_state`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self.state_dict = optimizer, optimizer.state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "state" in state:
            load_in_place(self._optimizer, state)
        else:
            self._optimizer.load_state_dict(state)
