import json

import pytest

from hookcore import ConfigError, HookcoreWarning
from hookcore.conformance._fixtures import On, dot_trainer, ones, rows
from hookcore.hooks import ProfilerHook


def windows(folder):
    found = [json.loads(path.read_text()) for path in folder.glob("profile/timings-*.json")]
    return sorted((it["first_step"], it["last_step"]) for it in found)


def test_the_costs_follow_the_clock(any_kit, monkeypatch):
    now = [0.0]
    for module in ("_state.progress", "_run.training", "_run.boundary"):
        monkeypatch.setattr(f"hookcore.{module}.perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    class Slow:
        def __iter__(self):
            for batch in rows(1, 1, 1, size=10):
                spend(2)
                yield batch

    timer = ProfilerHook(start=2, iters=3, timer_only=True)
    work = On(after_train_iter=lambda _: spend(3), after_val_iter=lambda _: spend(100))
    dot_trainer(any_kit, timer, work).fit(Slow(), ones(1), max_epochs=2)
    figures = [timer.timings[it] for it in ("reader_cost", "batch_cost", "samples_per_second")]
    assert figures == [2, 5, 2]


@pytest.mark.parametrize(
    ("repeat", "wanted"), [(2, [(2, 3), (5, 6)]), (None, [(2, 3), (5, 6), (8, 8)])]
)
def test_windows_repeat(any_kit, tmp_path, repeat, wanted):
    timer = ProfilerHook(2, 2, timer_only=True, repeat=repeat, gap=1)
    dot_trainer(any_kit, timer, work_dir=tmp_path).fit(ones(8), max_epochs=1)
    assert windows(tmp_path) == wanted


def test_a_resume_inside_the_window_profiles_the_rest(any_kit, tmp_path):
    for limit in (3, 6, 8):
        trainer = dot_trainer(any_kit, ProfilerHook(2, 4), work_dir=tmp_path)
        trainer.fit(ones(8), max_iters=limit)
    assert windows(tmp_path) == [(2, 3), (4, 5)]
    for first in (2, 4):
        trace = json.loads((tmp_path / f"profile/step-{first}/rank-0.pt.trace.json").read_text())
        assert [it["name"] for it in trace["traceEvents"]].count("Optimizer.step#SGD.step") == 2


def test_mistakes(any_kit, tmp_path):
    with pytest.raises(ConfigError, match="start must be a whole number of at least 1"):
        ProfilerHook(0, 1)
    with pytest.raises(ConfigError, match="both control the framework's profiler"):
        dot_trainer(any_kit, ProfilerHook(), ProfilerHook(), work_dir=tmp_path)
    with pytest.raises(ConfigError, match="nowhere to write"):
        dot_trainer(any_kit, ProfilerHook()).fit(ones(1), max_epochs=1)
    with pytest.warns(HookcoreWarning, match="starts at step 5, and the run ended at step 2"):
        dot_trainer(any_kit, ProfilerHook(), work_dir=tmp_path).fit(ones(2), max_epochs=1)
