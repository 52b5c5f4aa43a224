"""An iteration's outputs as one dict, which all hooks of a dialect share and may write to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from hookcore import BaseTrainer, ConfigError
from hookcore._run.run import run_of
from hookcore.compat._handover import has_graph, trainer_updates


class Watched(dict[str, Any]):
    """Tells `notice` of each item that is assigned."""

    def __init__(self, values: Mapping[str, Any], notice: Callable[[str, Any], None]) -> None:
        super().__init__(values)
        self._notice = notice

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._notice(name, value)

    def update(self, *args: Any, **values: Any) -> None:
        for name, value in dict(*args, **values).items():
            self[name] = value

    def setdefault(self, name: str, value: Any = None) -> Any:
        if name not in self:
            self[name] = value
        return self[name]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Outputs(Watched):
    def __init__(self, trainer: BaseTrainer, notice: Callable[[str, Any], None]) -> None:
        given = trainer.outputs
        super().__init__(given if isinstance(given, Mapping) else {"outputs": given}, notice)
        self._tensors, loss = run_of(trainer).state.engine.tensors, self.get("loss")
        self.is_live = has_graph(loss) and not trainer_updates(trainer)
        """Whether the loss has yet to go through the backward pass."""
        self._used = None
        if trainer.mode == "train" and not self.is_live and self._tensors.is_tensor(loss):
            self._used = loss  # hooks get a copy, for the metrics hold this one
            dict.__setitem__(self, "loss", self._tensors.clone(loss))

    def has_changed_a_used_loss(self) -> bool:
        now = None if self._used is None else self._tensors.keep_scalar(self.get("loss"))
        if now is None:
            return False
        [[before, after]] = self._tensors.read([[self._used, now]])
        self._used = now
        return before != after and before == before


def _refuse(self: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise ConfigError(f"hookcore does not let a hook change {self.called}.")


class FixedList(list[Any]):
    """A copy, so a change to it would be lost."""

    def __init__(self, items: Any, called: str) -> None:
        super().__init__(items)
        self.called = called

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


class FixedDict(dict[Any, Any]):
    """A copy, so a change to it would be lost."""

    def __init__(self, items: Any, called: str) -> None:
        super().__init__(items)
        self.called = called

    __setitem__ = __delitem__ = update = pop = popitem = clear = setdefault = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
