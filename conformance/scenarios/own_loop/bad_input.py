"""Mistakes get an error that names the cause, before training where that is possible."""

from pathlib import Path
from typing import Any

from hookcore import ArrayLoader, ConfigError, Hook
from hookcore.conformance._expect import equal, raises
from hookcore.conformance._fixtures import (
    On,
    Stream,
    dot_trainer,
    mean_output,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about


@about("update")
def limits(kit: Kit, folder: Path) -> None:
    with raises(ConfigError, "no limit", "max_epochs"):
        dot_trainer(kit).fit(ones(1))
    with raises(ConfigError, "max_iters", "at least 1"):
        dot_trainer(kit).fit(ones(1), max_iters=0)


@about("update")
def data(kit: Kit, folder: Path) -> None:
    cases: list[tuple[Any, Any, str]] = [
        ([], None, "train_data is empty"),
        (Stream([]), None, "train_data is empty"),
        (ArrayLoader(samples(0), 4), None, "train_data is empty"),
        (ones(1), [], "val_data is empty"),
        (iter(ones(3)), None, "train_data is a one-shot iterator"),
        (ones(1), (it for it in ones(3)), "val_data is a one-shot iterator"),
        (samples(4), None, "ArrayLoader"),
        (None, None, "iterable of batches"),
    ]
    for train_data, val_data, cause in cases:
        trainer = dot_trainer(kit)
        with raises(ConfigError, cause):
            trainer.fit(train_data, val_data, max_epochs=2)
        equal(trainer.step, 0, "the steps taken")


@about("update")
def a_one_shot_iterator_serves_while_it_lasts(kit: Kit, folder: Path) -> None:
    seen = On(after_train_iter=lambda trainer: trainer.to_numpy(trainer.batch).item())
    trainer, batches = dot_trainer(kit, seen), iter(rows(1, 2, 3, 4))
    trainer.fit(batches, max_iters=2)
    with raises(ConfigError, "one-shot"):
        trainer.fit(batches, max_iters=9)
    equal(seen.seen, [1, 2, 3, 4], "the batches")


@about("update")
def losses(kit: Kit, folder: Path) -> None:
    cases: list[tuple[Any, str]] = [
        (lambda model, x: {"cost": model(x).mean()}, r"\['cost'\].*\"loss\""),
        (lambda model, x: model(x), r"scalar.*shape \(2,\).*mean"),
        (lambda model, x: None, "return statement"),
        (lambda model, x: 1.0, "tensor itself"),
        (lambda model, x: (model(x).mean(), x), "a tuple"),
        (lambda model, x: {"loss": model(x).mean(), "weight": model(x)}, "weight must be a scalar"),
    ]
    for loss_fn, cause in cases:
        trainer = dot_trainer(kit, loss_fn=loss_fn)
        with raises(ConfigError, cause):
            trainer.fit(rows(1, size=2), max_epochs=1)
        equal(w_of(trainer), 0, "w")


@about("update")
def trainers(kit: Kit, folder: Path) -> None:
    class Misspelt(Hook):
        def after_trian_iter(self, trainer: Any) -> None: ...

    model = kit.dot([0.0])
    optimizer = kit.optimizer(model, "sgd", 0.1)
    with raises(ConfigError, "model must be"):
        kit.trainer("model", optimizer, mean_output)
    with raises(ConfigError, "optimizer must be"):
        kit.trainer(model, "sgd", mean_output)
    with raises(ConfigError, "trains=|none of the model's parameters"):
        kit.trainer(model, optimizer, mean_output, trains="nothing")
    with raises(ConfigError, "'fp32', 'bf16', 'fp16'"):
        dot_trainer(kit, precision="half")
    with raises(ConfigError, "device='abacus'"):
        dot_trainer(kit, device="abacus")
    with raises(ConfigError, "Misspelt.after_trian_iter", "after_train_iter"):
        dot_trainer(kit, Misspelt())
