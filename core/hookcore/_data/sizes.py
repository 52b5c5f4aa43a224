"""How many samples a batch has, and whether it matters where that is not certain."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hookcore._contracts.errors import ConfigError
from hookcore._data.batches import children, leaves
from hookcore._data.objects import attributes_of


class Doubt(NamedTuple):
    proportions: Hashable
    """Batches that are equal in this get the same shares of a mean, whichever size is right."""
    is_about_a_list: bool
    """Whether it is only that a list might hold fields. One batch without doubt rules that out."""
    why: str


class UnsureSize(int):
    """One of the sizes that a batch could have."""

    doubt: Doubt


class SizeCheck:
    """For the batches of one mean or gradient. It raises once their shares depend on a doubt."""

    def __init__(self) -> None:
        self._doubts: dict[Hashable, Doubt] = {}
        self._has_sure = False

    def add(self, doubts: Iterable[Doubt | None]) -> Doubt | None:
        """Return the doubt that all share. None stands for a known size or weight."""
        for doubt in doubts:
            if doubt is None:
                self._has_sure = True
            else:
                self._doubts.setdefault(doubt.proportions, doubt)
        unsettled = [
            it for it in self._doubts.values() if not (it.is_about_a_list and self._has_sure)
        ]
        if len(unsettled) + self._has_sure > 1:
            raise ConfigError(
                f"The number of samples in a batch is not clear: {unsettled[-1].why}. The batches "
                "differ, so means and accumulated gradients depend on it. Return it with the "
                'loss, as {"loss": loss, "weight": n}.'
            )
        return next(iter(unsettled), None)

    def doubts(self) -> list[Doubt | None]:
        return [*self._doubts.values(), *[None] * self._has_sure]


def doubt_in(value: object) -> Doubt | None:
    """Of a size, or of the names in a row of metrics."""
    return getattr(value, "doubt", None)


class _Sizes(NamedTuple):
    values: tuple[int, ...]
    agree: bool = True
    """If so the parts allow each of `values`; if not, these are all the parts' own sizes."""


def leading_size(batch: Any) -> int:
    """The number of samples, on which all parts of the batch agree; 1 if none has a size.

    If they allow several, or disagree, it is an `UnsureSize`.
    """
    try:  # the usual cases, in the fewest steps
        if type(batch) is tuple or type(batch) is list:
            shape = batch[0].shape
            size: int = shape[0]
            for item in batch:
                if item.shape[0] != size:
                    break
            else:
                if len(shape) != 3 or type(batch) is tuple or not _are_alike(batch):
                    return int(size)
                why = f"it may be {size} samples, or a list of {len(batch)} images"
                return _unsure(size, Doubt(("fields", len(batch)), False, why))
        elif type(batch) is dict:
            if len(firsts := {it.shape[0] for it in batch.values()}) == 1:
                return int(firsts.pop())
        elif not isinstance(batch, tuple):
            return int(batch.shape[0])
    except (AttributeError, IndexError, TypeError, KeyError):
        pass
    sizes = _sizes_of_whole(batch)
    if sizes is None:
        return 1
    (size, *others), agree = sizes
    if agree and others:
        why = f"its lists may hold {size} samples, or fields with {others[-1]} samples"
        return _unsure(size, Doubt(("lists", _ratios(size, others)), True, why))
    if not agree:
        why = f"its parts have the sizes {list(dict.fromkeys(sizes.values))}"
    elif type(batch) is list and all(len(getattr(it, "shape", ())) for it in batch):
        why = f"it may be {size} samples of differing lengths, or fields that are time first"
    else:
        return size
    return _unsure(size, Doubt(_ratios(size, [*others, *_second_axis(batch)]), False, why))


def total_size(batches: Sequence[Any]) -> int:
    """Of a window whose loss comes as one number."""
    sizes = list(map(leading_size, batches))
    doubts = list(map(doubt_in, sizes))
    try:
        doubt = SizeCheck().add(doubts) if any(doubts) else None
    except ConfigError:  # it matters only beside a window of other batches
        doubt = next(filter(None, doubts))._replace(
            proportions=tuple(doubts), is_about_a_list=False
        )
    return sum(sizes) if doubt is None else _unsure(sum(sizes), doubt)


def _sizes_of_whole(batch: Any) -> _Sizes | None:
    if type(batch) is tuple and (as_fields := _common(batch)):
        return as_fields
    if (sizes := _sizes(batch)) or isinstance(batch, str | bytes) or children(batch) is not None:
        return sizes
    has_length = hasattr(batch, "__len__") and not hasattr(batch, "shape")
    return _common(attributes_of(batch).values()) or (_Sizes((len(batch),)) if has_length else None)


def _sizes(part: Any) -> _Sizes | None:
    if (stated := _stated_size(part)) is not None:
        return _Sizes((stated,))
    if hasattr(part, "shape") and hasattr(part, "dtype"):
        return _Sizes((int(part.shape[0]),)) if len(part.shape) else None
    if (inside := children(part)) is None:
        return None
    as_fields = _common(inside)
    if not isinstance(part, list | tuple) or hasattr(part, "_fields") or not _are_alike(part):
        return as_fields
    # Such a list may hold one item for each sample.
    return _Sizes((len(part), *(as_fields.values if as_fields and as_fields.agree else ())))


def _common(parts: Iterable[Any]) -> _Sizes | None:
    each = [it for it in map(_sizes, parts) if it is not None]
    if not each:
        return None
    fewest = min((it.values for it in each), key=len)
    shared = tuple(size for size in fewest if all(it.agree and size in it.values for it in each))
    return _Sizes(shared or tuple(size for it in each for size in it.values), bool(shared))


def _stated_size(part: Any) -> int | None:
    """What packed sequences, batches of graphs and the like say of themselves."""
    if isinstance(part, tuple) and hasattr(part, "batch_sizes"):
        return int(part.batch_sizes[0])
    if isinstance(part, tuple) and hasattr(part, "n_node"):
        return len(part.n_node)
    for name in ("num_graphs", "batch_size"):
        size = getattr(part, name, None)
        if isinstance(size, tuple) and size:
            size = size[0]
        if type(size) is int:
            return size
    return None


def _are_alike(items: Sequence[Any]) -> bool:
    kinds = {(type(it), len(getattr(it, "shape", ())), getattr(it, "dtype", None)) for it in items}
    return len(kinds) == 1


def _second_axis(batch: Any) -> set[int]:
    """Where the samples are if time comes first, provided that all arrays agree on it."""
    found = {int(it.shape[1]) for it in leaves(batch) if len(getattr(it, "shape", ())) > 1}
    return found if len(found) == 1 else set()


def _ratios(size: int, others: Iterable[int]) -> frozenset[Fraction]:
    return frozenset(Fraction(it, size or 1) for it in (size, *others))


def _unsure(size: int, doubt: Doubt) -> UnsureSize:
    unsure = UnsureSize(size)
    unsure.doubt = doubt
    return unsure
