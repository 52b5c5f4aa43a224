"""Checks for scenarios. Unlike `assert`, they survive `python -O` and need no pytest."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hookcore import HookcoreWarning, UnsupportedError


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def first_difference(found: Any, wanted: Any, path: str = "", dtypes: bool = False) -> str | None:
    """Where two nested values first differ, bit for bit or in `dtypes`; NaN equals NaN."""
    if isinstance(found, Mapping) and isinstance(wanted, Mapping):
        if found.keys() != wanted.keys():
            return f"{path} has the keys {list(found)}, not {list(wanted)}"
        pairs = [(f"{path}[{key!r}]", found[key], wanted[key]) for key in found]
    elif isinstance(found, list | tuple) and isinstance(wanted, list | tuple):
        pairs = [(f"{path}[{at}]", *it) for at, it in enumerate(zip(found, wanted, strict=False))]
        pairs.append((f"the length of {path or 'it'}", len(found), len(wanted)))
    else:
        if dtypes and any(isinstance(it, np.ndarray | np.generic) for it in (found, wanted)):
            found, wanted = np.asarray(found), np.asarray(wanted)
            if found.dtype != wanted.dtype:
                return f"{path or 'it'} has the dtype {found.dtype}, not {wanted.dtype}"
        if isinstance(found, np.ndarray) or isinstance(wanted, np.ndarray):
            is_float = np.asarray(found).dtype.kind == np.asarray(wanted).dtype.kind == "f"
            is_same = np.array_equal(found, wanted, equal_nan=is_float)
        else:
            is_same = bool(found == wanted or (found != found and wanted != wanted))
        return None if is_same else f"{path or 'it'} is {found!r:.300}, not {wanted!r:.300}"
    return next(filter(None, (first_difference(a, b, at, dtypes) for at, a, b in pairs)), None)


def equal(found: Any, wanted: Any, what: str = "") -> None:
    difference = first_difference(found, wanted, what, dtypes=True)
    expect(difference is None, str(difference))


def close(found: Any, wanted: Any, what: str = "", *, tolerance: float = 1e-6) -> None:
    if isinstance(wanted, Mapping):
        equal(sorted(found), sorted(wanted), f"the keys of {what}")
        for key in wanted:
            close(found[key], wanted[key], f"{what}[{key!r}]", tolerance=tolerance)
        return
    equal(np.shape(found), np.shape(wanted), f"the shape of {what}")
    is_close = np.allclose(found, wanted, rtol=tolerance, atol=tolerance)
    expect(is_close, f"{what or 'it'} is {found!r:.500}, not about {wanted!r:.500}")


@contextmanager
def raises(kind: type[BaseException], *patterns: str) -> Iterator[None]:
    """The block must raise `kind`, with each of `patterns` in its message or its notes."""
    try:
        yield
    except UnsupportedError:
        raise
    except kind as error:
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        for pattern in patterns:
            expect(re.search(pattern, text), f"{pattern!r} is not in the error: {text}")
    else:
        raise AssertionError(f"No {kind.__name__} was raised.")


@contextmanager
def warns(*patterns: str) -> Iterator[None]:
    """The block must give exactly one `HookcoreWarning` for each of `patterns`, in order."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HookcoreWarning)
        yield
    messages = [str(it.message) for it in caught if it.category is HookcoreWarning]
    equal(len(messages), len(patterns), f"the number of warnings ({messages})")
    for pattern, message in zip(patterns, messages, strict=True):
        expect(re.search(pattern, message), f"{pattern!r} is not in the warning: {message}")
