"""A program that was written against a release finds every name and signature that it used."""

import json
import runpy
from abc import ABC, abstractmethod
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SURFACE = runpy.run_path(str(HERE / "surface.py"))


def test_release_0_1_is_kept():
    released = dict(map(json.loads, (HERE / "release_0_1.jsonl").read_text().splitlines()))
    assert list(SURFACE["broken"](released, SURFACE["current"]())) == []


def broken(before, now):
    described = [SURFACE["describe"]({"It": it}, [object.__new__(it)]) for it in (before, now)]
    return "; ".join(SURFACE["broken"](*described))


def having(*bases, **members):
    return type("It", bases, {"__module__": __name__, **members})


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        (lambda self, a, b=1, c=2, *, d=3, e=4: 0, None),
        (lambda self, a=0, b=1, d=3, **more: 0, None),
        (lambda self, a, *, d=3: 0, "no longer takes b"),
        (lambda self, z, b=1, *, d=3: 0, "no longer takes a"),
        (lambda self, b=1, a=0, *, d=3: 0, "by position"),
        (lambda self, a, c=2, b=1, *, d=3: 0, "by position"),
        (lambda self, a, *, b=1, d=3: 0, "no longer takes b"),
        (lambda self, a, /, b=1, *, d=3: 0, "no longer takes a"),
        (lambda self, a, b=2, *, d=3: 0, "default of b"),
        (lambda self, a, b=1, *, d: 0, "default of d"),
        (lambda self, a, b=1, *, d=3, e: 0, "now requires e"),
        (property(lambda self: 0), "cannot be called"),
    ],
)
def test_a_signature_may_only_grow(method, fault):
    found = broken(having(run=lambda self, a, b=1, *, d=3: 0), having(run=method))
    assert fault in found if fault else found == ""


def test_members_may_move_and_be_added_but_not_go():
    before = having(run=lambda self: 0, size=property(len, setattr))
    assert broken(before, having(before, more=lambda self: 0)) == ""
    assert broken(before, having(size=property(len))) == "It.run is gone; It.size cannot be set"


def test_an_attribute_may_become_a_property():
    def described(kind):
        return SURFACE["describe"]({"It": kind}, [kind()])

    before = described(having(__init__=lambda self: setattr(self, "step", 0)))
    assert list(SURFACE["broken"](before, described(having(step=property(len))))) == []
    assert list(SURFACE["broken"](before, described(having()))) == ["It.step is gone"]


def test_no_abstract_method_may_be_added():
    kinds = having(ABC), having(ABC, run=abstractmethod(lambda self: 0))
    found = SURFACE["broken"](*(SURFACE["describe"]({"It": it}) for it in kinds))
    assert list(found) == ["It makes its subclasses define run"]
