"""Periodic hooks in a running loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hookcore import Every, PeriodicHook
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, dot_trainer, ones
from hookcore.hooks import CheckpointHook, EvalHook, LoggerHook


class Due(PeriodicHook):
    def before_run(self, trainer):
        self.steps = []

    def on_interval(self, trainer):
        self.steps.append(trainer.step)


def drive(trainer, count, between=lambda step: None):
    with trainer.drive(max_iters=count) as run:
        run.begin_epoch()
        while True:
            run.begin_iter()
            if not run.end_iter(np.float32(1)):
                return
            between(trainer.step)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.dictionaries(st.integers(1, 29), st.none() | st.integers(1, 9), max_size=3),
    st.booleans(),
)
def test_intervals_come_round_though_they_change_between_iterations(intervals, changes, in_place):
    pytest.importorskip("torch")
    first, *others = hooks = [Due(it, name=f"due {at}") for at, it in enumerate(intervals)]

    def change(step):
        if in_place and first.every and changes.get(step):
            first.every.n = changes[step]
        elif step in changes:
            first.every = changes[step] and Every(changes[step])

    drive(dot_trainer(load_kit("torch"), *hooks), 30, change)
    wanted, every = [], intervals[0]
    for step in range(1, 31):
        wanted += [step] if every and step % every == 0 else []
        every = changes.get(step, every)
    assert first.steps == wanted
    assert [it.steps for it in others] == [list(range(n, 31, n)) for n in intervals[1:]]


class EachIteration(Due):
    def after_train_iter(self, trainer):
        self.steps.append(trainer.step)


class Odd(Every):
    def due_after_iter(self, trainer):
        return trainer.step % 2 == 1


class Growing(Due):
    """Its interval is 7 until step 3 has begun, and then 2."""

    is_late = False
    every = property(lambda self: Every(2 if self.is_late else 7), lambda self, _: None)

    def before_train_iter(self, trainer):
        self.is_late = trainer.step >= 2


def test_a_subclass_that_decides_for_itself_is_asked_each_time(any_kit):
    odd = Due(1)
    odd.every = Odd(100)
    cases = [(EachIteration(100), [1, 2, 3, 4, 5]), (odd, [1, 3, 5]), (Growing(1), [4])]
    for hook, wanted in cases:
        dot_trainer(any_kit, hook).fit(ones(5), max_epochs=1)
        assert hook.steps == wanted


@pytest.mark.parametrize("name", ["step", "max_iters", "epoch", "stop_reason"])
def test_counters_are_for_reading(any_kit, name):
    with pytest.raises(AttributeError, match=name):
        setattr(dot_trainer(any_kit), name, 6)


def test_an_evaluations_row_is_written_by_the_next_step(any_kit):
    class Rows(LoggerHook):
        def write(self, trainer, step, row):
            written.append((step, trainer.step))

    written = []
    dot_trainer(any_kit, Rows(1000), EvalHook(4)).fit(ones(11), ones(1), max_epochs=1)
    assert written == [(4, 5), (8, 9), (11, 11)]


def test_an_interval_comes_round_again_after_a_rollback(any_kit, tmp_path):
    def go_back(trainer):
        if trainer.step == 7 and trainer.resume_step is None:
            trainer.request_rollback(3)

    due = Due(5)
    hooks = due, CheckpointHook(2, keep=None), On(before_train_iter=go_back)
    dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(11), max_epochs=1)
    assert due.steps == [5, 5, 10]
