"""What stands for the parts of a batch that `jit` cannot take, such as texts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from hookcore import ConfigError

_USES = (
    "eq ne lt le gt ge hash bool len iter contains getitem call str format fspath "
    "int float index add radd mul rmul mod"
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    value: Any

    def opened(self, texts: Sequence[Any] | None) -> Any:
        return self.value


@jax.tree_util.register_static
@dataclass(frozen=True)
class Absent:
    """Equal for all batches of one layout, so another text compiles nothing."""

    index: int
    is_text: bool

    def opened(self, texts: Sequence[Any] | None) -> Any:
        if texts is None:
            return Unreadable(self)
        return texts[self.index] if self.index < len(texts) else None


class Unreadable:
    """A function may pass it on or return it. Any other use raises."""

    def __init__(self, absent: Absent) -> None:
        self.absent = absent

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str if self.absent.is_text else Unreadable  # for `isinstance`

    def __getattr__(self, name: str) -> Any:
        # Libraries ask any value whether it is an array.
        if name.startswith("_") or name in ("shape", "dtype", "ndim", "aval"):
            raise AttributeError(name)
        _refuse(self)


def _refuse(self: Unreadable, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ConfigError(
        f"The function uses {'a text' if self.absent.is_text else 'an object'} of the batch, and "
        "compiled JAX code sees only arrays. Turn it into numbers in the data, as in "
        'batch["is_rare"] = np.array(task == "rare"), and choose with jnp.where.'
    )


for _use in _USES.split():
    setattr(Unreadable, f"__{_use}__", _refuse)
