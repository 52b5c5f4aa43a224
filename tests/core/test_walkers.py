"""The walker over batches, and the one over object graphs."""

import collections
import dataclasses
import enum
import functools
import random
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from hookcore import ConfigError
from hookcore._data.batches import children, leaves, map_batch, rebuild
from hookcore._data.objects import reachable
from hookcore._data.parts import parts_of
from hookcore.backends.torch import Trainer
from hookcore.conformance._expect import equal


class Items(list):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize(
    "make",
    [
        lambda *it: it,
        lambda *it: Items(it),
        lambda *it: torch.Size(it),
        Pair,
        collections.namedtuple("Named", "a b"),
        dataclasses.make_dataclass("Frozen", ["a", "b"], frozen=True, slots=True),
        lambda a, b: collections.OrderedDict(b=a, a=b),
        lambda a, b: collections.UserDict(a=a, b=b),
        lambda a, b: types.SimpleNamespace(a=a, b=b),
    ],
)
def test_every_container_is_opened_and_rebuilt_alike(make):
    batch = make(1, 2)
    assert list(children(batch)) == list(leaves([batch])) == [1, 2]
    for new in (rebuild(batch, [10, 20]), map_batch(lambda it: it * 10, batch)):
        assert (type(new), new, batch) == (type(batch), make(10, 20), make(1, 2))


def test_a_prediction_of_torch_max_comes_to_the_host():
    trainer = Trainer(torch.nn.Identity(), None, None)
    [found] = trainer.predict([torch.eye(2)], lambda model, x: x.max(1))
    equal(list(found), [np.ones(2, "f4"), np.arange(2)])


def is_generator(value):
    return isinstance(value, random.Random)


def paths(*roots, **options):
    return [path for path, _ in reachable(roots, is_generator, **options)]


def holding(**attributes):
    return types.SimpleNamespace(**attributes)


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def nested(value, depth):
    return functools.reduce(lambda inner, _: holding(inner=[inner]), range(depth), value)


def in_a_subclass_of_list(own):
    items = Items([1, 2])
    items.own = own
    return items


def in_a_module(own):
    module = types.ModuleType("augmentations")
    module.own = own
    return lambda: module.own.random()


def code_with_a_global(source):
    def make(own):
        exec(source, known := {"OWN": own, "__name__": "script"})
        return known["made"]

    return make


HOLDERS = {
    "slots": Slotted,
    "a long list": lambda own: [*(("a", at) for at in range(5000)), ("b", own)],
    "a long dict": lambda own: {**dict.fromkeys(range(300)), "own": own},
    "other keys": lambda own: {enum.Enum("Split", "train").train: own},
    "a deque": lambda own: collections.deque([own]),
    "a set": lambda own: {own},
    "deep": lambda own: nested(own, 60),
    "a subclass of list": in_a_subclass_of_list,
    "a class attribute": lambda own: type("Own", (), {"transform": holding(own=own)})(),
    "a dataset with a dtype": lambda own: type("Own", (), {"dtype": "f4", "own": own})(),
    "a keyword default": lambda own: lambda *, own=own: None,
    "a module": in_a_module,
    "a decorated function": lambda own: torch.no_grad()(lambda: own),
    "a comprehension": code_with_a_global("made = lambda: [OWN.random() for _ in 'ab']"),
    "a helper method": code_with_a_global("class A:\n def _noise(self): OWN\nmade = A()"),
    "a static method": code_with_a_global(
        "class A:\n @staticmethod\n def noise(): OWN\nmade = lambda: A.noise()"
    ),
}


@pytest.mark.parametrize("where", HOLDERS)
def test_a_generator_is_found(where):
    own = random.Random(0)
    assert [it for _, it in reachable([holding(it=HOLDERS[where](own))], is_generator)] == [own]


def test_the_search_loads_nothing():
    class Lazy(list):
        def __iter__(self):
            raise OSError("no such file")

    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError("not connected")

    gone = weakref.proxy(Items())
    assert paths(holding(a=Lazy([0] * 300 + [random.Random()]), b=Proxy(), c=gone)) == ["0.a.300"]


def test_the_paths_that_checkpoints_have():
    near, shared, other, of_class = (random.Random(it) for it in range(4))
    kind = type("Own", (), {"own": of_class, "__call__": lambda self: other})
    first = holding(samples=[near] * 300, a=holding(b={"c": [near]}), shared=shared, call=kind())
    assert paths(first, holding(again=shared)) == [
        "0.shared",
        "1.again",
        "0.call.class.0",
        "0.call.__call__.other",
        "0.a.b.c.0",
    ]
    assert paths(holding(own=holding(own=near)), apart=[near]) == []


def test_a_search_that_reaches_its_limit_raises():
    many = holding(own=[random.Random(it) for it in range(300)])
    assert len(paths(many, limit=400)) == 300
    with pytest.raises(ConfigError, match=r"more than 200 objects.*0\.own"):
        paths(many, limit=200)


@pytest.mark.parametrize(
    "sample",
    [
        lambda at, _: (f"{at}.jpg", at),
        lambda at, _: {"path": Path(f"{at}.jpg"), "boxes": [[at, 1.0]], "x": np.zeros(1)},
        lambda at, shared: Slotted([at, shared]),
        lambda at, shared: holding(label=at, transform=shared),
    ],
)
def test_samples_are_not_searched_one_by_one(sample):
    shared, calls = holding(own=random.Random(0)), []
    dataset = holding(samples=[sample(at, shared) for at in range(50_000)], last=[[[shared]]])
    dataset.vocabulary = {str(at): at for at in range(50_000)}
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        found = paths(dataset, limit=2000)
    finally:
        sys.setprofile(None)
    assert found == ["0.last.0.0.0.own"]
    assert len(calls) < 25_000


def test_all_parts_of_a_large_concatenation_are_found():
    inner = [Items([1]) for _ in range(5000)]
    found = parts_of(ConcatDataset([Subset(it, [0]) for it in inner]))
    assert list(map(id, found[5001:])) == list(map(id, inner))


class Noisy:
    def __init__(self):
        self.folders = [[(f"{folder}/{at}", at) for at in range(250)] for folder in range(200)]
        self.transform = holding(transforms=[holding(rng=np.random.default_rng(0))])
        self.each = [random.Random(at) for at in range(257)]
        self.slotted = Slotted([(torch.Generator().manual_seed(0),)] * 300)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        noise = self.transform.transforms[0].rng.random() + self.each[-1].random()
        return torch.rand(1, generator=self.slotted.held[0][0]) + noise


def test_a_large_dataset_with_generators_resumes_as_a_plain_loop_goes_on(tmp_path):
    for limit in (2, 4):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        trainer = Trainer(model, optimizer, lambda it, x: it(x).sum(), work_dir=tmp_path)
        trainer.fit(DataLoader(Noisy()), max_iters=limit)
    assert model.weight.item() == -sum(DataLoader(Noisy())).item()
