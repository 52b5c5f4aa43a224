"""Each backend here has one fault that real trainers have had, and a scenario must catch it."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

from hookcore.backends.torch import Trainer
from hookcore.conformance import all_scenarios
from hookcore.conformance.kits.backends.torch_kit import TorchKit


def unweighted_accumulation(engine, step):
    def backward(batches, index, sends):
        (step._loss(batches, index) / step.options.accumulate).backward()

    step._weighted_backward, step._finish_window = backward, lambda: None


def gradients_never_cleared(engine, step):
    step.zero_gradients = lambda: None


def no_clipping(engine, step):
    step.clip_gradients = lambda: None


def skips_are_not_counted(engine, step):
    step.skipped = lambda: 0


def rate_only_reported(engine, step):
    rates = step.get_lrs()
    step.get_lrs, step.set_lrs = (
        lambda: list(rates),
        lambda new: rates.__setitem__(slice(None), new),
    )


def evaluation_in_training_mode(engine, step):
    engine.weights.evaluating = nullcontext


def modes_reset_after_evaluation(engine, step):
    @contextmanager
    def evaluating():
        engine.weights.model.eval()
        yield
        engine.weights.model.train()

    engine.weights.evaluating = evaluating


def random_state_not_restored(engine, step):
    engine.random.set = lambda state: None


def optimizer_not_restored(engine, step):
    step.load_optimizer_state = lambda state: None


def loader_left_to_replay(engine, step):
    engine.source = lambda *arguments, **options: None


def weights_not_copied(engine, step):
    engine.tensors.to_numpy = lambda tensor: tensor.detach().numpy()


def loss_read_every_step(engine, step):
    run = step.run
    step.run = lambda batches: (engine.tensors.read([]), run(batches))[1]


def silent_fp32(engine, step):
    step.forward = torch.autocast("cpu", enabled=False)(step.forward)
    engine.at_precision = lambda fn: fn


FAULTS = [
    (unweighted_accumulation, "updates.a_short_last_window_is_a_full_update"),
    (unweighted_accumulation, "updates.accumulation_follows_the_weight"),
    (gradients_never_cleared, "updates.equals_a_plain_loop"),
    (gradients_never_cleared, "updates.the_loss_curve_is_that_of_every_backend"),
    (no_clipping, "updates.clipping"),
    (skips_are_not_counted, "updates.schedule_and_ema_wait_for_a_skipped_update"),
    (silent_fp32, "updates.bf16"),
    (rate_only_reported, "schedules.a_factor_counts_updates_not_batches"),
    (weights_not_copied, "schedules.early_stop"),
    (evaluation_in_training_mode, "evaluation.predictions_come_in_order_without_dropout"),
    (modes_reset_after_evaluation, "evaluation.a_layers_mode_outlasts_an_evaluation"),
    (loss_read_every_step, "evaluation.metrics_are_read_only_when_needed"),
    (random_state_not_restored, "resume.from_every_boundary"),
    (optimizer_not_restored, "resume.from_every_boundary"),
    (loader_left_to_replay, "loaders.skipped_samples_are_not_read"),
]


def kit_with(fault):
    class Broken(Trainer):
        def make_engine(self, model, options):
            engine = super().make_engine(model, options)
            make_step = engine.step

            def step(*arguments):
                made = make_step(*arguments)
                fault(engine, made)
                return made

            engine.step = step
            return engine

    class BrokenKit(TorchKit):
        def trainer(self, *arguments, **options):
            return Broken(*arguments, **options)

    return BrokenKit()


@pytest.mark.parametrize(("fault", "name"), FAULTS)
def test_the_scenario_catches_the_fault(fault, name):
    [scenario] = [it for it in all_scenarios() if it.name == name]
    outcome = scenario.run(kit_with(fault))
    assert outcome.status == "fail"
    assert "\nAssertionError" in outcome.detail


def test_a_third_party_joins_by_entry_point_and_a_failure_is_the_exit_code(tmp_path):
    (tmp_path / "other.py").write_text(
        "from hookcore.conformance.kits.backends.torch_kit import TorchKit\n"
        "class OtherKit(TorchKit):\n"
        "    name = 'other'\n"
        "    def optimizer(self, model, kind, lr):\n"
        "        return super().optimizer(model, kind, 2 * lr)\n"
    )
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hookcore.conformance]\nother = other:OtherKit\n")
    backends = ["--backend", "torch", "--backend", "other"]
    command = [sys.executable, "-m", "hookcore.conformance", *backends, "-k", "updates.clipping"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout.splitlines()[2].split() == [
        "|",
        "updates.clipping",
        "|",
        "pass",
        "|",
        "FAIL",
        "|",
    ]
    assert "updates.clipping on other failed" in result.stderr
