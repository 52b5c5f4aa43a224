"""Choosing tensors by name."""

import sys

import pytest
import torch

from hookcore._contracts.patterns import matching
from hookcore.backends.torch import Trainer
from hookcore.hooks import FreezeHook, LayerStatsHook

NAMES = ["a.1.w", "a.10.w", "a.1.b", "ab.w", "c[0].w"]


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("a.1", [0, 2]),
        ("a.", [0, 1, 2]),
        ("a*", [0, 1, 2, 3]),
        ("a.1?", [1]),
        ("a.*.w", [0, 1]),
        ("c[0]", [4]),
        (["ab.w", "*.b"], [2, 3]),
    ],
)
def test_a_pattern_chooses_names_in_their_order(pattern, wanted):
    assert matching(NAMES, pattern) == [NAMES[at] for at in wanted]


@pytest.mark.parametrize("hook", [lambda: FreezeHook("0", until=1), lambda: LayerStatsHook(1)])
def test_calls_grow_in_proportion_to_the_tensors(hook):
    def calls(count):
        body = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(count)))
        model, made = torch.nn.Sequential(body, torch.nn.Linear(1, 1)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, lambda it, x: it(x).sum(), hooks=[hook()])
        sys.setprofile(lambda *_: made.append(None))
        try:
            trainer.fit([torch.ones(1)] * 2, max_epochs=1)
        finally:
            sys.setprofile(None)
        return len(made)

    calls(1)  # which imports what is needed
    assert calls(200) < 10 * calls(20)
