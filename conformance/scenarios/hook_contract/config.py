"""Hooks that are built from a file."""

import math
from pathlib import Path

from hookcore import HOOKS, build_hooks
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, dot_trainer, ones, rows, w_of
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario

_TYPED = """
hooks:
  - type: backwardhook
    Accumulate: "2"
    clip_norm: 25e-1
  -
  - {type: CheckpointHook, every: 1_0e-1, keep: null, name: "1e-3"}
"""


@scenario
def a_file_as_people_type_it_trains(kit: Kit, folder: Path) -> None:
    path = folder / "hooks.YML"
    path.write_bytes(_TYPED.replace("\n", "\r\n").encode("utf-16"))
    hooks = build_hooks(path)
    equal(hooks[1].name, "1e-3", "the quoted name")
    trainer = dot_trainer(kit, *hooks, work_dir=folder / "run")
    trainer.fit(rows(1, 3, 4, 6), max_epochs=1)
    close(w_of(trainer), -0.1 * (2 + 2.5), "w after a mean of 2 and a clipped mean of 5")
    equal(trainer.checkpoint_steps(), [1, 2], "checkpoints")


@scenario
def a_schedule_with_a_warmup(kit: Kit, folder: Path) -> None:
    warmup = {"length": 2, "mode": "factor", "factor": 0.5}
    hooks = build_hooks([{"type": "LrHook", "factor": {"type": "cosine"}, "warmup": warmup}])
    rates = On(after_train_iter=lambda trainer: trainer.lr)
    dot_trainer(kit, *hooks, rates).fit(ones(4), max_epochs=1)
    cosine = [0.1 * (1 + math.cos(math.pi * t / 4)) / 2 for t in range(4)]
    close(rates.seen, [cosine[0] * 0.5, cosine[1] * 0.75, *cosine[2:]], "rates")


@scenario
def templates_train(kit: Kit, folder: Path) -> None:
    path = folder / "hooks.yaml"
    path.write_text("".join(map(HOOKS.template, ("BackwardHook", "LrHook", "EarlyStopHook"))))
    trainer = dot_trainer(kit, *build_hooks(path))
    trainer.fit(ones(1), rows(-1), max_epochs=9)
    equal(trainer.step, 4, "steps: one best, and a patience of three")
