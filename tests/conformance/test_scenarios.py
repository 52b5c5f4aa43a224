"""Every scenario on every backend. It passes, or has the outcome that outcomes.json records."""

import functools
import inspect
import json
import runpy
from pathlib import Path

import pytest

from hookcore.conformance import Outcome, all_scenarios, kit_names, load_kit
from hookcore.conformance._fixtures import dot_trainer

DOCS = Path(__file__).parents[2] / "docs"
OUTCOMES = json.loads(Path(__file__).with_name("outcomes.json").read_text())
TABLE = runpy.run_path(str(DOCS / "make_conformance.py"))
EXPECTED = {kit: TABLE["by_scenario"](column) for kit, column in OUTCOMES.items()}

kit_of = functools.cache(load_kit)

# The rest costs minutes and says little about the queue. `--backend jax-fused` runs all.
ALWAYS_FUSED = (
    *("updates.", "schedules.", "steering.", "recovery.", "custom_steps.", "working_ahead."),
    *("resume.from_every_boundary", "last_saves.a_signal_cuts"),
)
# These are slow and say little about a host. `--backend` with its name runs all.
RARELY_HOSTED = ("loggers.mlflow", "loggers.wandb", "profiling.")
HOSTS = ("lightning", "transformers", "keras-jax", "keras-torch")


def cases():
    for backend in kit_names():
        for scenario in all_scenarios():
            # Those with two processes stay on one worker, which keeps the processes running.
            shares_ranks = "on_ranks(" in inspect.getsource(scenario._function)
            marks = [pytest.mark.xdist_group(f"ranks-{backend}")] if shares_ranks else []
            if backend == "keras-torch":  # it runs in a further process, of which one is enough
                marks = [pytest.mark.xdist_group(backend)]
            if backend == "jax-fused" and not scenario.name.startswith(ALWAYS_FUSED):
                marks.append(pytest.mark.on_request)
            if backend in HOSTS and scenario.name.startswith(RARELY_HOSTED):
                marks.append(pytest.mark.on_request)
            yield pytest.param(backend, scenario, id=f"{backend}-{scenario.name}", marks=marks)


def judge(outcome, expected, *, is_on_cpu):
    assert outcome.status != "fail", outcome.detail
    if outcome.status != "pass":
        assert outcome == expected, "If this outcome is meant, run `make table`."
        pytest.skip(f"{outcome.status}: {outcome.detail}")
    # A GPU may pass what a CPU has to refuse.
    assert expected is None or not is_on_cpu(), "It passes now: run `make table`."


@pytest.mark.parametrize(("backend", "scenario"), list(cases()))
def test_scenario(backend, scenario):
    kit, expected = kit_of(backend), EXPECTED[backend].get(scenario.name)
    judge(scenario.run(kit), expected, is_on_cpu=lambda: dot_trainer(kit).peak_memory() is None)


@pytest.mark.parametrize(
    ("outcome", "expected", "verdict"),
    [
        (Outcome("refused", "No bf16."), ("refused", "No bf16."), pytest.skip.Exception),
        (Outcome("refused", "No bf16."), None, AssertionError),
        (Outcome("refused", "No bf16."), ("refused", "No fp16."), AssertionError),
        (Outcome("not tested", "No bf16."), ("refused", "No bf16."), AssertionError),
        (Outcome("pass"), ("refused", "No bf16."), AssertionError),
        (Outcome("fail", "No bf16."), ("fail", "No bf16."), AssertionError),
    ],
)
def test_only_an_expected_outcome_is_a_skip(outcome, expected, verdict):
    with pytest.raises((AssertionError, pytest.skip.Exception)) as raised:
        judge(outcome, expected, is_on_cpu=lambda: True)
    assert raised.type is verdict


def test_the_outcomes_name_only_real_scenarios_and_backends():
    assert set().union(*EXPECTED.values()) <= {it.name for it in all_scenarios()}
    assert list(OUTCOMES) == TABLE["COLUMNS"]


def test_only_the_own_loops_scenarios_can_be_not_applicable():
    for scenario in all_scenarios():
        assert bool(scenario.concerns) == (scenario.part == "own_loop"), scenario.name


def test_the_page_is_current():
    assert TABLE["page"](OUTCOMES) == (DOCS / "conformance.md").read_text(), "Run `make table`."
