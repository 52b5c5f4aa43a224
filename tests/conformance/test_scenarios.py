"""Every scenario on every backend. It passes, or is refused for the reason in refusals.json."""

import functools
import inspect
import json
import runpy
from pathlib import Path

import pytest

from hookcore.conformance import Outcome, all_scenarios, kit_names, load_kit
from hookcore.conformance._fixtures import dot_trainer

DOCS = Path(__file__).parents[2] / "docs"
REFUSALS = json.loads(Path(__file__).with_name("refusals.json").read_text())

kit_of = functools.cache(load_kit)

# The rest costs minutes and says little about the queue. `--backend jax-fused` runs all.
ALWAYS_FUSED = (
    *("updates.", "schedules.", "steering.", "recovery.", "custom_steps.", "working_ahead."),
    *("resume.from_every_boundary", "last_saves.a_signal_cuts"),
)
# These are slow and say little about a host. `--backend lightning` or `transformers` runs all.
RARELY_HOSTED = ("loggers.mlflow", "loggers.wandb", "profiling.", "loaders.a_native_loader_with")


def cases():
    for backend in kit_names():
        for scenario in all_scenarios():
            # Those with two processes stay on one worker, which keeps the processes running.
            shares_ranks = "on_ranks(" in inspect.getsource(scenario._function)
            marks = [pytest.mark.xdist_group(f"ranks-{backend}")] if shares_ranks else []
            if backend == "jax-fused" and not scenario.name.startswith(ALWAYS_FUSED):
                marks.append(pytest.mark.on_request)
            if backend in ("lightning", "transformers") and scenario.name.startswith(RARELY_HOSTED):
                marks.append(pytest.mark.on_request)
            yield pytest.param(backend, scenario, id=f"{backend}-{scenario.name}", marks=marks)


def judge(outcome, expected_refusal, *, is_on_cpu):
    assert outcome.status != "fail", outcome.detail
    if outcome.status == "refused":
        assert outcome.detail == expected_refusal, "If this refusal is meant, run `make table`."
        pytest.skip(outcome.detail)
    # A GPU may pass what a CPU has to refuse.
    assert expected_refusal is None or not is_on_cpu(), "It is no longer refused: `make table`."


@pytest.mark.parametrize(("backend", "scenario"), list(cases()))
def test_scenario(backend, scenario):
    kit, expected = kit_of(backend), REFUSALS.get(scenario.name, {}).get(backend)
    judge(scenario.run(kit), expected, is_on_cpu=lambda: dot_trainer(kit).peak_memory() is None)


@pytest.mark.parametrize(
    ("outcome", "expected", "verdict"),
    [
        (Outcome("refused", "No bf16."), "No bf16.", pytest.skip.Exception),
        (Outcome("refused", "No bf16."), None, AssertionError),
        (Outcome("refused", "No bf16."), "No fp16.", AssertionError),
        (Outcome("pass"), "No bf16.", AssertionError),
        (Outcome("fail", "No bf16."), "No bf16.", AssertionError),
    ],
)
def test_only_an_expected_refusal_is_a_skip(outcome, expected, verdict):
    with pytest.raises((AssertionError, pytest.skip.Exception)) as raised:
        judge(outcome, expected, is_on_cpu=lambda: True)
    assert raised.type is verdict


def test_the_refusals_name_only_real_scenarios_and_backends():
    assert REFUSALS.keys() <= {it.name for it in all_scenarios()}
    assert {backend for it in REFUSALS.values() for backend in it} <= set(kit_names())


def test_the_page_is_current():
    page = runpy.run_path(str(DOCS / "make_conformance.py"))["page"](REFUSALS)
    assert page == (DOCS / "conformance.md").read_text(), "Run `make table`."
