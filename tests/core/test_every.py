from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookcore import ConfigError, Every, Hook, PeriodicHook


@pytest.mark.parametrize(
    ("given_as", "n", "unit"),
    [
        (500, 500, "iter"),
        ("500", 500, "iter"),
        ("1_000 steps", 1000, "iter"),
        ("1e3", 1000, "iter"),
        (" 2 Epochs ", 2, "epoch"),
        ("epoch", 1, "epoch"),
        ("15 min", 900, "second"),
        ("1.5h", 5400, "second"),
    ],
)
def test_spellings(given_as, n, unit):
    every = Every(given_as)
    assert (every.n, every.unit) == (n, unit)
    assert Every(every) == every == Every(str(every))


@pytest.mark.parametrize(
    "bad", [0, -1, "0 epochs", "0 min", "1.5 epochs", 2.5, True, "", "2 weeks", "1..2", None, [1]]
)
def test_bad_intervals_are_named(bad):
    with pytest.raises(ConfigError) as caught:
        Every(bad)
    assert repr(bad) in str(caught.value)


def test_a_hooks_bad_interval_names_the_hook():
    with pytest.raises(ConfigError, match=r"mine: .*every=0.*at least 1"):
        PeriodicHook(0, name="mine")


@given(st.integers(-3, 12), st.integers(1, 60))
def test_helpers_fire_at_each_multiple(n, total):
    hook, wanted = Hook(), list(range(n, total + 1, n)) if n > 0 else []
    for helper, counter in [
        (hook.every_n_iters, "iter"),
        (hook.every_n_epochs, "epoch"),
        (hook.every_n_inner_iters, "inner_iter"),
    ]:
        fired = [at + 1 for at in range(total) if helper(SimpleNamespace(**{counter: at}), n)]
        assert fired == wanted


@given(st.integers(1, 12), st.integers(1, 60))
def test_an_interval_fires_only_in_its_own_unit(n, total):
    runs = [SimpleNamespace(step=done, epoch=done - 1) for done in range(1, total + 1)]
    iters, epochs = Every(n), Every(n, "epochs")
    assert sum(map(iters.due_after_iter, runs)) == total // n
    assert sum(map(epochs.due_after_epoch, runs)) == total // n
    assert not any(map(iters.due_after_epoch, runs)) and not any(map(epochs.due_after_iter, runs))


@given(st.lists(st.integers(0, 25), max_size=50), st.integers(1, 20))
def test_a_clock_interval_fires_once_in_each_period_that_has_an_iteration(durations, period):
    every, now, fired, periods = Every(period, "s"), 0, 0, set()
    for duration in durations:
        clock = SimpleNamespace(elapsed_before=now, elapsed=now + duration)
        now += duration
        fired += every.due_after_iter(SimpleNamespace(clock=clock))
        periods.add(now // period)
    assert fired == len(periods - {0})
