"""PyTorch on a device that is not the CPU. It cannot be removed, so it has its own process."""

import json
import runpy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from hookcore.conformance import all_scenarios

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SLOW_AND_OF_NO_DEVICE = ("loggers.mlflow", "loggers.wandb", "profiling.")

pytestmark = pytest.mark.xdist_group("stand-in")


@pytest.fixture(scope="module")
def there():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE)
        import on_a_device

        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            yield lambda name, *more: pool.submit(getattr(on_a_device, name), *more).result(240)


@pytest.fixture(scope="module")
def expected():
    table = runpy.run_path(str(ROOT / "docs" / "make_conformance.py"))
    return table["by_scenario"](json.loads(table["OUTCOMES"].read_text())[table["STAND_IN"]])


def test_the_host_never_waits_between_two_reports(there, tmp_path):
    assert there("waits_in_each_step", tmp_path, None) == [0] * 6


@pytest.mark.parametrize("extra", ["fp16", "skip_nonfinite", "rollback"])
def test_a_step_that_may_be_undone_waits_once(there, tmp_path, extra):
    assert max(there("waits_in_each_step", tmp_path, extra)) == 1


@pytest.mark.parametrize(
    "case",
    [
        "prefetch_survives_a_loader_that_fills_the_same_memory",
        "a_void_batch_spoils_no_gradient_of_its_window",
        "a_column_of_labels_has_a_digest",
        "a_parameter_outside_the_model_follows_it",
    ],
)
def test_case(there, case):
    there(case)


@pytest.mark.parametrize(
    "name", [it.name for it in all_scenarios() if not it.name.startswith(SLOW_AND_OF_NO_DEVICE)]
)
def test_scenario(there, expected, name):
    outcome = there("outcome_of", name)
    assert outcome.status != "fail", outcome.detail
    assert outcome == expected.get(name, ("pass", "")), "If this is meant, run `make table`."
    if outcome.status != "pass":
        pytest.skip(f"{outcome.status}: {outcome.detail}")
