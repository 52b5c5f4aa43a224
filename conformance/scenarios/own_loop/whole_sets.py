"""A batch's size, metrics over a whole set, and several sets."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ConfigError
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import dot_trainer, w_of
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.whole_sets import fit_with_a_metric, wanted
from hookcore.hooks import BackwardHook


def _time_first(size: int, value: float) -> Any:
    return {"x": np.full((5, size, 1), value, "f4"), "y": np.zeros(size, "f4")}


def _first_step(model: Any, batch: Any) -> Any:
    return model(batch["x"][0]).mean()


@about("update")
def parts_that_disagree_ask_for_a_weight(kit: Kit, folder: Path) -> None:
    def weighted(model: Any, batch: Any) -> Any:
        return {"loss": _first_step(model, batch), "weight": len(batch["y"])}

    uneven = [_time_first(3, 0), _time_first(1, 4)]
    with raises(ConfigError, r"sizes \[5, [13]\]", '"weight"'):
        dot_trainer(kit, loss_fn=_first_step).evaluate(uneven)
    with raises(ConfigError, '"weight"'):
        dot_trainer(kit, loss_fn=_first_step).fit(uneven, max_epochs=1)
    close(dot_trainer(kit, loss_fn=weighted, w=[1.0]).evaluate(uneven), {"val/loss": 1})
    # Equal batches have equal shares whichever axis counts, whatever size another set has.
    train, val = [_time_first(3, 0), _time_first(3, 4)], [_time_first(2, 1), _time_first(2, 3)]
    trainer = dot_trainer(kit, loss_fn=_first_step, w=[1.0])
    close(trainer.fit(train, val, max_epochs=1), {"train/loss": [2], "val/loss": [1.2]})


@about("update")
def a_batch_of_no_weight_is_ignored(kit: Kit, folder: Path) -> None:
    def loss_fn(model: Any, batch: Any) -> Any:
        x, mask = batch
        return {"loss": (model(x) * mask).sum() / mask.sum(), "weight": mask.sum()}

    data = [(np.ones((2, 1), "f4"), np.full(2, it, "f4")) for it in (1, 0, 0, 0)]
    for accumulate in (1, 2):
        trainer = dot_trainer(kit, BackwardHook(accumulate), loss_fn=loss_fn, w=[1.0])
        history = trainer.fit(data, data, max_epochs=1)
        close([w_of(trainer), *history["train/loss"], *history["val/loss"]], [0.9, 1, 0.9])


@about("data")
def a_metric_sees_each_sample_once_over_ranks(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, fit_with_a_metric, None, 2, 2), [wanted(1)] * 2)
