"""Finding where two runs part, and asking a live run from outside."""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, Hook
from hookcore._cli import main
from hookcore.conformance._expect import equal, expect
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    mlp_trainer,
    ones,
    rows,
    samples,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, FingerprintHook


def command(*arguments: Any) -> tuple[int, list[str]]:
    with redirect_stdout(output := io.StringIO()):
        code = main(list(map(str, arguments)))
    return code, output.getvalue().splitlines()


def fit(kit: Kit, folder: Path, *hooks: Hook, odd_batch: int = -1, **options: Any) -> None:
    draws = On(before_train_iter=lambda _: random.random())
    data = [samples(4, seed=99 if at == odd_batch else at) for at in range(8)]
    mlp_trainer(kit, draws, *hooks, dropout=0.2, work_dir=folder, **options).fit(data, max_epochs=1)


def edit(trainer: BaseTrainer) -> None:
    name, weight = list(trainer.get_weights(list(trainer.parameters())).items())[-1]
    trainer.set_weights({name: np.nextafter(weight, np.float32(9))})


@scenario
def diff_names_the_first_step_and_its_cause(kit: Kit, folder: Path) -> None:
    halve: On = at_step(3, lambda it: it.set_lr_factor(halve, 0.5))
    others: dict[str, tuple[list[Hook], dict[str, Any]]] = {
        "step 0: random": ([], {"seed": 1}),
        "step 0: config": ([], {"config": {"fold": 1}}),
        "step 6: batch": ([], {"odd_batch": 5}),
        "step 3: random": ([at_step(2, lambda _: np.random.random(), "before_train_iter")], {}),
        "step 4: lr": ([halve], {}),
        "step 5: weights": ([at_step(4, edit)], {}),
        "step 1: update": ([BackwardHook(clip_norm=1e-9)], {}),
    }
    fit(kit, folder / "a", FingerprintHook())
    for at, (line, (hooks, options)) in enumerate(others.items()):
        fit(kit, folder / str(at), FingerprintHook(), *hooks, **options)
        code, lines = command("diff", folder / "a", folder / str(at))
        equal((code, lines[0]), (1, line))
    *_, kept, edited = mlp_trainer(kit).parameters()
    detail = command("diff", folder / "a", folder / "5")[1][1]
    expect(edited in detail and kept not in detail, detail)
    fit(kit, folder / "sparse", FingerprintHook(4), odd_batch=5)
    expect("steps 5 to 8" in command("diff", folder / "a", folder / "sparse")[1][2], "the interval")


@scenario
def diff_finds_a_stray_draw_by_the_model(kit: Kit, folder: Path) -> None:
    """On JAX it is the model's own keys that move, and no global generator."""

    def call_the_model(trainer: BaseTrainer) -> None:
        trainer.model(kit.tensor(samples(4)[0]))

    fit(kit, folder / "a", FingerprintHook())
    fit(kit, folder / "b", FingerprintHook(), at_step(3, call_the_model))
    code, lines = command("diff", folder / "a", folder / "b")
    equal((code, lines[0]), (1, "step 4: random"))


def _fit_on_ranks(kit: Kit, rank: int, folder: Path, odd: float) -> None:
    data = rows(rank, 1, odd if rank else 1, 1)
    dot_trainer(kit, FingerprintHook(), work_dir=folder, seed=0).fit(data, max_epochs=1)


@scenario
def fingerprints_cover_every_rank(kit: Kit, folder: Path) -> None:
    for name, odd in (("a", 1), ("b", 2)):
        on_ranks(kit, _fit_on_ranks, folder / name, odd)
    equal(
        command("diff", folder / "a", folder / "b"),
        (1, ["step 3: batch", "  On rank 1: The batch differs."]),
    )


def _be_asked(kit: Kit, rank: int, folder: Path) -> Any:
    def ask() -> Any:
        return [
            command(it, folder, *["--timeout", 60] * (it != "inspect"))
            for it in ("inspect", "save", "eval", "stop")
        ]

    with ThreadPoolExecutor(1) as outside:
        asks = at_step(1, lambda it: outside.submit(ask) if it.is_main else None)
        slowly = On(after_train_iter=lambda _: time.sleep(0.02))
        trainer = dot_trainer(kit, asks, slowly, work_dir=folder)
        history = trainer.fit(ones(8000), ones(2), max_epochs=1)
    answers = asks.seen[0].result() if asks.seen[0] else None
    return answers, (trainer.step, trainer.checkpoint_steps(), history.steps["val/loss"])


def _check_answers(answers: Any, found: Any) -> None:
    last, [saved, at_the_end], [evaluated, _] = found
    equal([code for code, _ in answers] + [at_the_end], [0, 0, 0, 0, last])
    starts = (
        "The run is alive",
        f"Saved step {saved} ",
        f"Evaluated step {evaluated}:  val/loss -",
        f"The run has ended at step {last}.",
    )
    for (_, lines), start in zip(answers, starts, strict=True):
        expect(lines[0].startswith(start), f"{lines[0]!r} does not start with {start!r}")


@scenario
def a_live_run_answers_and_a_stale_request_stops_none(kit: Kit, folder: Path) -> None:
    (folder / ".request-0badc0de-1-stop").touch()
    answers, found = _be_asked(kit, 0, folder)
    _check_answers(answers, found)
    equal(command("stop", folder)[0], 1, "the exit code without a run")
    trainer = dot_trainer(kit, work_dir=folder)
    trainer.fit(ones(8000), ones(2), max_iters=found[0] + 2)
    equal((trainer.step, trainer.stop_reason), (found[0] + 2, None))


@scenario
def all_ranks_serve_a_request_at_the_same_step(kit: Kit, folder: Path) -> None:
    (answers, found), (_, theirs) = on_ranks(kit, _be_asked, folder)
    equal(theirs, found)
    _check_answers(answers, found)
