"""The optimizer inside a static program: its rate and its state. The program makes the update."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import paddle

from hookcore import CheckpointError, ConfigError, UnsupportedError
from hookcore._contracts.refusals import wrong_framework
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._optimizer import LayerState, refuse_plateau
from hookcore.checks import abridge
from hookcore.engine import Scheduler, Step


class StaticStep(Step):
    """`weights` has the variable of each of the network's tensors, by the tensor's name."""

    def __init__(
        self, optimizer: Any, program: Any, scope: Any, weights: Mapping[str, str]
    ) -> None:
        self.optimizer, self._scope = optimizer, scope
        self._owned = _private.owned_scheduler(optimizer)
        [self._sent] = self.get_lrs()
        self._is_sent_for_us = hasattr(program, "lr_scheduler")
        lasting = [it.name for it in program.list_vars() if it.persistable] if program else []
        self._rates = [it for it in lasting if re.fullmatch(r"(opt_)?learning_rate_\d+", it)]
        others = set(lasting) - {*self._rates, *weights.values(), "feed", "fetch"}
        self._slots = _by_lasting_name(sorted(others), weights)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("The Engine's static program keeps its gradients to itself.")

    backward = apply = gradients = grad_norm = _refuse

    def outputs(self) -> dict[str, Any]:
        return {}

    def skipped(self) -> int:
        return 0

    def set_skipped(self, count: int) -> None:
        """No update is ever skipped."""

    def loss_scale(self) -> float:
        scale = self._slots.get("loss_scaling")
        return 1.0 if scale is None else float(self._read(scale).item())

    def _read(self, variable: str) -> Any:
        return _private_engine.read_variable(self._scope, variable)

    def get_lrs(self) -> list[float]:
        return [float(self.optimizer.get_lr() if self._owned is None else self._owned.last_lr)]

    def set_lrs(self, rates: list[float]) -> None:
        if self._owned is None:
            _private_engine.report_rate(self.optimizer, rates[0])
        else:
            self._owned.last_lr = rates[0]
        self.send_rate()

    def send_rate(self) -> None:
        """The executor does this only for a scheduler that the program was built with."""
        [rate] = self.get_lrs()
        if rate == self._sent or self._is_sent_for_us:
            return
        if not self._rates:
            raise UnsupportedError("The Engine's program has no learning rate that can be set.")
        _private_engine.report_rate(self.optimizer, rate)
        for variable in self._rates:
            value = self._read(variable)
            value[...] = self._sent = rate
            _private_engine.write_variable(self._scope, variable, value)

    def scheduler(self, native: Any) -> Scheduler | None:
        scheduler = self._owned if native is None else native
        if scheduler is None:
            return None
        refuse_plateau(scheduler)
        if not isinstance(scheduler, paddle.optimizer.lr.LRScheduler):
            raise wrong_framework("scheduler", scheduler, "paddle", "a paddle LRScheduler")
        if self._owned not in (None, scheduler):
            raise ConfigError(
                "The learning rate has two owners: LrHook's scheduler and the one that the "
                "optimizer was built with. Keep one of them."
            )
        self._owned = scheduler
        return _Scheduler(scheduler)

    def state_dict(self) -> dict[str, Any]:
        slots = {name: self._read(it) for name, it in self._slots.items()}
        return {
            "kind": type(self.optimizer).__name__,
            "variables": {name: it for name, it in slots.items() if it is not None},
            "lr": self.get_lrs()[0],
            "scheduler": None if self._owned is None else self._owned.state_dict(),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        kind = type(self.optimizer).__name__
        if "variables" not in state:
            raise CheckpointError("It was saved in dynamic mode, not by an Engine.")
        if state["kind"] != kind:
            raise CheckpointError(f"It is {state['kind']}'s, not {kind}'s.")
        if others := state["variables"].keys() ^ self.state_dict()["variables"].keys():
            raise CheckpointError(f"Only one of the two optimizers holds {abridge(others)}.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state["variables"].items():
            _private_engine.write_variable(self._scope, self._slots[name], value)
        if self._owned is None:
            self.set_lrs([state["lr"]])
        elif state["scheduler"] is not None:
            self._owned.set_state_dict(copy.deepcopy(state["scheduler"]))


def _by_lasting_name(variables: list[str], weights: Mapping[str, str]) -> dict[str, str]:
    """Paddle numbers variables over the whole process, so `linear_7.w_0_moment1_2` is stored as
    `fc.weight/moment1`."""
    owners = {variable: name for name, variable in weights.items()}
    found: dict[str, str] = {}
    for variable in variables:
        cuts = [it.start() for it in re.finditer("[_@]", variable)]
        cut = next((at for at in reversed(cuts) if variable[:at] in owners), None)
        name = variable if cut is None else f"{owners[variable[:cut]]}/{variable[cut + 1 :]}"
        plain = re.sub(r"_\d+$", "", name)
        found[name if plain in found else plain] = variable
    return found


class _Scheduler(LayerState):
    def step(self) -> None:
        self._thing.step()
