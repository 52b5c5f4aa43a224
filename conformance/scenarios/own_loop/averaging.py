"""An equal-weight average, and running statistics that fit it."""

from pathlib import Path

import numpy as np

from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    dot_trainer,
    mlp_trainer,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.averaging import load_natively, statistics_of
from hookcore.hooks import CheckpointHook, RollbackHook, SwaHook


@about("checkpoints")
def a_rollback_takes_its_steps_out_of_the_mean(kit: Kit, folder: Path) -> None:
    for start in (1, 3):  # the checkpoint has an average, or none yet
        hooks = SwaHook(start, 1), CheckpointHook(2), RollbackHook()
        trainer = dot_trainer(kit, *hooks, work_dir=folder / str(start))
        trainer.fit(rows(1, 1, 1, np.nan, 1, 1), max_epochs=1)
        close(w_of(trainer), -0.1 * (start + 5) / 2, "w")


@about("modes")
def frozen_statistics_stay(kit: Kit, folder: Path) -> None:
    trainer = mlp_trainer(kit, SwaHook(1, 1, data=[samples(4)]), batchnorm=True, dropout=0.1)
    kit.freeze_batchnorm(trainer.model)
    before = statistics_of(trainer.get_weights())
    trainer.fit([samples(4)], max_epochs=2)
    equal(statistics_of(trainer.get_weights()), before, "the statistics")


@about("checkpoints")
def a_second_call_goes_on_from_weights_that_the_script_loads(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, SwaHook(1, 1))
    trainer.fit(ones(2), max_epochs=1)
    load_natively(trainer, 7)
    trainer.fit(ones(2), max_epochs=2)
    close(w_of(trainer), (-0.1 - 0.2 + 6.9 + 6.8) / 4, "the mean")
