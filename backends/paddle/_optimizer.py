"""An optimizer's state by the model's own parameter names."""

import copy
from collections.abc import Callable
from typing import Any

import paddle

from hookcore import CheckpointError
from hookcore._contracts.refusals import plateau_scheduler
from hookcore._data.objects import reachable
from hookcore._eager.attributes import Attributes
from hookcore._eager.model import EagerTensors
from hookcore._eager.schedulers import EagerScheduler
from hookcore.backends.paddle import _private
from hookcore.checks import abridge

Names = dict[int, str]
"""Each parameter's name, by its `id`."""


def _family(optimizer: Any) -> list[Any]:
    """`optimizer`, and those that it wraps."""
    found = [optimizer]
    for member in found:
        held = vars(member).values()
        found += [
            it for it in held if isinstance(it, paddle.optimizer.Optimizer) and it not in found
        ]
    return found


class OptimizerState:
    """Without `names`, as for `register_state`, parameters are known by their order."""

    def __init__(
        self, optimizer: Any, tensors: EagerTensors, names: Callable[[], Names] | None = None
    ) -> None:
        self._optimizer, self._tensors, self._family = optimizer, tensors, _family(optimizer)
        self.parameters = _private.optimizer_parameters(optimizer)
        self._names = names or (lambda: {id(it): f"#{at}" for at, it in enumerate(self.parameters)})
        self.rated = self._family[-1]
        """The one with the learning rate. LookAhead has its `alpha` in that place."""
        self._scheduler: tuple[Any, EagerScheduler] | None = None
        self._attributes: Attributes | None = None

    def watch(self) -> None:
        """Note how it and its scheduler have been built."""
        self.scheduler()
        if not all(map(_private.keeps_all_in_slots, self._family)):
            self._attributes = Attributes(
                self._optimizer, self._tensors, self._by_name, _private.is_base_attribute
            )

    def _by_name(self) -> dict[str, Any]:
        names = self._names()
        return {names[id(it)]: it for it in self.parameters}

    def scheduler(self) -> EagerScheduler | None:
        """The one that the optimizer owns."""
        owned = _private.owned_scheduler(self.rated)
        if owned is not None and (self._scheduler is None or self._scheduler[0] is not owned):
            self._scheduler = owned, EagerScheduler(owned, self._tensors)
        return None if owned is None or self._scheduler is None else self._scheduler[1]

    def multipliers(self) -> list[float]:
        """What each parameter's rate is of the optimizer's. A plain tensor has no options."""
        options = (getattr(it, "optimize_attr", None) or {} for it in self.parameters)
        return [float(it.get("learning_rate", 1)) for it in options]

    def set_lr(self, rate: float) -> None:
        scheduler = _private.owned_scheduler(self.rated)
        if scheduler is None:
            self.rated.set_lr(rate)
        else:  # set_lr would refuse; this is what the optimizer reads at each step
            scheduler.last_lr = rate

    def state_dict(self) -> dict[str, Any]:
        scheduler, by_name = self.scheduler(), self._by_name()
        own, *inner = (
            {name: _private.optimizer_slots(member, it) for name, it in by_name.items()}
            for member in self._family
        )
        return {
            "state": own,
            "inner": inner,
            "lr": self.rated.get_lr(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "attributes": self._attributes and self._attributes.state_dict(),
        }

    def check(self, saved: dict[str, Any]) -> None:
        if others := saved["state"].keys() ^ self._by_name().keys():
            raise CheckpointError(f"Only one of the two optimizers holds {abridge(others)}.")

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.check(saved)
        if "inner" not in saved:  # in format 1 the saved rate is the outermost one's
            self.rated = self._optimizer
        for member, slots in zip(
            self._family, [saved["state"], *saved.get("inner", ())], strict=False
        ):
            self._load_slots(member, slots)
        if (scheduler := self.scheduler()) is None:
            self.rated.set_lr(float(saved["lr"]))
        elif saved["scheduler"] is not None:
            scheduler.load_state_dict(copy.deepcopy(saved["scheduler"]))
        if self._attributes and saved.get("attributes"):
            self._attributes.load_state_dict(saved["attributes"])

    def _load_slots(self, optimizer: Any, saved: dict[str, Any]) -> None:
        parameters = {name: it for name, it in self._by_name().items() if saved[name]}
        _private.forget_optimizer_slots(optimizer)
        _private.create_optimizer_slots(optimizer, list(parameters.values()))
        for name, parameter in parameters.items():
            slots, values = _private.optimizer_slots(optimizer, parameter), saved[name]
            if slots.keys() != values.keys():
                raise CheckpointError(
                    f"For {name} the saved optimizer has {sorted(values)}, and this one has "
                    f"{sorted(slots)}. Build it with the options that it had."
                )
            for kind, slot in slots.items():
                self._tensors.copy_into(slot, values[kind])

    def settings(self) -> dict[str, Any]:
        return {k: it for member in self._family for k, it in _private.options_of(member).items()}


class LayerState:
    """Anything with Paddle's `set_state_dict`, which reports a mismatch only in its result."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state_dict(self) -> Any:
        return dict(self._thing.state_dict())

    def load_state_dict(self, state: Any) -> None:
        missing, unexpected = self._thing.set_state_dict(dict(state)) or ((), ())
        if missing or unexpected:
            raise CheckpointError(
                f"The saved state does not fit this {type(self._thing).__name__}: "
                f"{abridge({*missing, *unexpected})}."
            )


def refuse_plateau(scheduler: Any) -> None:
    """Also inside another, such as `LinearWarmup`, which would pass it its count as the score."""
    kind = paddle.optimizer.lr.ReduceOnPlateau
    for _, found in reachable([scheduler], lambda it: isinstance(it, kind)):
        raise plateau_scheduler(found)
