"""Comparing what `FingerprintHook` has written."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hookcore._contracts.errors import abridge
from hookcore._diff.parting import Comparison, Parting, side_by_side
from hookcore._folder.logs import Row, rows_of

_CAUSES = ("weights", "batch", "random", "lr", "loss", "update")
_PLAIN = ("random", "lr", "loss")
_UNLIKE = (
    " From step {} on, their digests were made in different ways, as on a CPU and on a GPU, so "
    "batches and weights are not compared."
)
_SAME = (
    " According to the fingerprints, the batch, the RNG state and the learning rates are the same."
)
_GENERATORS = ("Python's", "NumPy's", "the framework's")
_KEYS = len(_GENERATORS)


def compare(one: Path, other: Path) -> Comparison | None:
    names, theirs = ({it.name for it in run.glob("fingerprints*.jsonl")} for run in (one, other))
    unlike: list[int] = []
    each = [_first_parting(one / it, other / it, unlike) for it in sorted(names & theirs)]
    if not any(last is not None for _, last in each):
        return None
    partings = [it for it, _ in each if it is not None]
    limit = _UNLIKE.format(*unlike) if unlike else ""
    if not partings:
        last = min(last or 0 for _, last in each)
        what = "what is compared" if unlike else "all fingerprints"
        return Comparison([], f"The runs agree in {what}, up to step {last}.{limit}")
    # On one rank is the cause, and on the others only what follows from it.
    first = min(partings, key=lambda it: (it.step, _CAUSES.index(it.cause)))
    return Comparison([first._replace(detail=first.detail + limit)])


def _first_parting(one: Path, other: Path, unlike: list[int]) -> tuple[Parting | None, int | None]:
    """And the last step that was compared. `unlike` gets the first step with two methods."""
    rank = one.stem.removeprefix("fingerprints").removeprefix("-rank-")
    where, agreed_at = f"On rank {rank}: " if rank else "", None
    used = [
        it for it, flags in enumerate(zip(*map(_is_used, (one, other)), strict=True)) if any(flags)
    ]
    for a, b in side_by_side(_named(one), _named(other)):
        is_alike = a["method"] == b["method"]
        unlike += [] if is_alike or unlike else [a["step"]]
        for cause in _CAUSES if is_alike else _PLAIN:
            if cause in a and cause in b and (detail := _difference(cause, a, b, used)):
                return Parting(a["step"], cause, where + detail, agreed_at), a["step"]
        agreed_at = a["step"]
    return None, agreed_at


def _sound_rows(path: Path) -> Iterator[Row]:
    """Without those that damage has left as JSON, but not as a fingerprint."""
    for row in rows_of(path):
        with suppress(ValueError, TypeError, AttributeError):
            for name in row.keys() & {"weights", "update"}:
                base64.b64decode(row[name].partition(" ")[2], validate=True)
            texts, numbers = row.get("names", []), row.get("random", [])
            if {*map(type, texts)} <= {str} and {*map(type, numbers)} <= {int}:
                yield row


def _is_used(path: Path) -> list[bool]:
    """A generator that nothing draws from differs between any two runs without a seed."""
    first: dict[int, int] = {}
    flags = [False] * (_KEYS + 1)
    for row in _sound_rows(path):
        for at, state in _random_state(row).items():
            flags[at] |= first.setdefault(at, state) != state
    return flags


def _random_state(row: Row) -> dict[int, int]:
    """Each generator's, and that of the keys where the row has it."""
    return dict(enumerate(row.get("random", ()))) | ({_KEYS: row["keys"]} if "keys" in row else {})


def _random_difference(a: Row, b: Row, used: list[int]) -> str | None:
    one, other = _random_state(a), _random_state(b)
    apart = [at for at in used if at in one and at in other and one[at] != other[at]]
    if names := [_GENERATORS[at] for at in apart if at != _KEYS]:
        return f"The state of {' and '.join(names)} generator differs."
    return "The PRNG keys of the model or of the loss function differ." if apart else None


def _named(path: Path) -> Iterator[Row]:
    """A row has the names and the method only where they change."""
    names: list[str] = []
    method = None
    for row in _sound_rows(path):
        names, method = row.setdefault("names", names), row.setdefault("method", method)
        yield row


def _difference(cause: str, a: Row, b: Row, used: list[int]) -> str | None:
    if cause == "random":
        return _random_difference(a, b, used)
    if cause == "lr" and a["lr"] == b["lr"] and a.get("lrs") != b.get("lrs"):
        return (
            "The first learning rate is the same, and that of another group or optimizer differs."
        )
    if a[cause] == b[cause]:
        return None
    if cause == "batch":
        return "The batch differs."
    if cause in ("lr", "loss"):
        is_sure = cause == "loss" and a["method"] == b["method"]
        return f"It is {a[cause]} in one and {b[cause]} in the other.{_SAME * is_sure}"
    one, other = (_by_name(it["names"], it[cause]) for it in (a, b))
    apart = [name for name in one | other if one.get(name) != other.get(name)]
    when = "after the update, with the same loss" if cause == "update" else "before the update"
    names = abridge(apart, 10) or "some weights"
    return f"These differ {when if a['step'] else 'at the start'}: {names}."


def _by_name(names: list[str], digest: str) -> dict[str, bytes]:
    each = base64.b64decode(digest.partition(" ")[2])
    return {name: each[2 * at : 2 * at + 2] for at, name in enumerate(names)}
