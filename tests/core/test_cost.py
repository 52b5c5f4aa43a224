"""What an iteration costs, counted in calls. The benchmarks measure the time."""

import re
import sys

from hookcore import Hook
from hookcore.conformance._fixtures import On, dot_trainer, ones


def calls_in_an_iteration(kit, *hooks, **options):
    """Python calls into hookcore and these hooks, from the end of iteration 5 to that of 6."""
    calls = []

    def profile(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith(("hookcore.", __name__)):
            calls.append(frame.f_code.co_qualname)

    class Switch(Hook):
        def after_train_iter(self, trainer):
            sys.setprofile(profile if trainer.step == 5 else None)

    dot_trainer(kit, Switch(), *hooks, **options).fit(ones(8), max_epochs=1)
    return calls


def test_a_hook_without_iteration_stages_adds_no_call(kit):
    idle = [On(after_train_epoch=id, before_run=id, after_val_iter=id) for _ in range(20)]
    assert calls_in_an_iteration(kit, *idle) == calls_in_an_iteration(kit)


def test_a_hook_adds_one_call_even_through_a_generic_stage(kit):
    class Generic(Hook):
        def after_iter(self, trainer): ...

    more = calls_in_an_iteration(kit, *[Generic() for _ in range(100)])
    assert len(more) - len(calls_in_an_iteration(kit)) == 100


def test_timing_is_shown_only_when_asked_for(any_kit):
    hook = On(after_train_iter=id)
    trainer = dot_trainer(any_kit, hook, time_hooks=True)
    trainer.fit(ones(7), max_epochs=1)
    for name, calls in (("On", 7), ("data", 8), ("step", 7), ("device wait", 7)):
        assert re.search(rf"{name} +[\d.]+ s +{calls} calls", trainer.describe())
    assert "calls" not in dot_trainer(any_kit, hook).describe()
    assert not any("timed" in call for call in calls_in_an_iteration(any_kit))
