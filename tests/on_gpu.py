"""`make test-gpu`: scenarios and a benchmark on the accelerator, for each installed framework.

It needs no test tool. With a backend's name it runs that one's scenarios, in this process.
"""

import inspect
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from hookcore.conformance import all_scenarios, load_kit
from hookcore.conformance._fixtures import On, dot_trainer

ROOT = Path(__file__).parents[1]
SECONDS = 8 * 60
GROUPS = (
    *("updates", "gradient_norm", "micro_batches", "averaging", "evaluation", "whole_sets"),
    *("resume", "recovery", "working_ahead", "looking_in"),
)


def prefetch_survives_reused_memory(kit):
    """Only a real GPU copies late enough for this to go wrong."""
    import torch

    rows = torch.zeros(2**20, 1)
    for memory in (rows.pin_memory(), rows.cuda()):
        seen = On(after_train_iter=lambda it: it.batch[[0, -1], 0])
        dot_trainer(kit, seen).fit(map(memory.fill_, range(200)), max_epochs=1, prefetch=4)
        assert [it.tolist() for it in seen.seen] == [[it, it] for it in range(200)]


def run_scenarios(kit):
    """The names of those that fail."""
    kit.trainer, failed = partial(kit.trainer, deterministic=True), []
    for scenario in all_scenarios():
        if scenario.group in GROUPS and "_ranks(" not in inspect.getsource(scenario._function):
            status, detail = scenario.run(kit)
            if status == "fail" and "ModuleNotFoundError" in detail:
                status, detail = "not tested", detail.splitlines()[-1]
            print(f"{kit.name} {scenario.name}: {status} {detail}", flush=True)
            failed += [scenario.name] * (status == "fail")
    return failed


def on_backend(name):
    kit = load_kit(name)
    trainer = dot_trainer(kit, deterministic=True)
    if trainer.peak_memory() is None:
        sys.exit(f"{name} has found no GPU, and would compute on {trainer.device}.")
    if name == "torch" and trainer.device.type == "cuda":
        prefetch_survives_reused_memory(kit)
    if failed := run_scenarios(kit):
        sys.exit(f"These fail on {name}: {', '.join(failed)}")


def main():
    names = [it for it in ("torch", "paddle", "jax") if find_spec(it)]
    if not names:
        sys.exit("No framework is installed.")
    deadline, failed = time.monotonic() + SECONDS, []
    for name in names:
        for command in ([__file__, name], [ROOT / "benchmarks" / "transformer.py", name, "device"]):
            try:
                subprocess.run(
                    [sys.executable, *command], check=True, timeout=deadline - time.monotonic()
                )
            except subprocess.SubprocessError as error:
                failed.append(f"{name}: {error}")
                break
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    on_backend(sys.argv[1]) if sys.argv[1:] else main()
