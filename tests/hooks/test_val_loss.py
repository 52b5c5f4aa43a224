import json
import sys

import numpy as np
import pytest
from PIL import Image

from hookcore import ArrayLoader, ConfigError
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import dot_trainer, ones, rows
from hookcore.hooks import EarlyStopHook, ValLossHook

X = np.array([[1], [2], [3], [6]], np.float32)


def on_first(model, batch):
    return model(batch[0]).mean()


def run(kit, hook, **options):
    trainer = dot_trainer(kit, hook, w=[1.0], lr=0.0, **{"loss_fn": on_first, **options})
    return trainer.fit([(X, X)], max_epochs=1)


def test_curves_are_drawn_whatever_the_labels(any_kit, tmp_path):
    def kind(batch):
        return np.where(batch[0][:, 0] > 2, r"$\bad{$", "猫")

    history = run(any_kit, ValLossHook([(X,)], group_by=kind), work_dir=tmp_path)
    assert history["val_loss/loss/kind=猫"] == [1.5]
    for name in ("summary", "by-kind"):
        with Image.open(tmp_path / f"val_loss/curve/{name}.png") as image:
            has_first_colour = (np.asarray(image)[..., :3] == (31, 119, 180)).all(-1).any()
        assert has_first_colour


def test_groups_use_the_returned_weight(any_kit):
    def by_tokens(model, batch):
        return {"loss": on_first(model, batch), "weight": batch[0].sum()}

    hook = ValLossHook(ArrayLoader((X, np.array([0, 0, 0, 1])), 1), group_by=1, max_batches=2)
    history = run(any_kit, hook, eval_fn=by_tokens)
    assert history["val_loss/loss/1=0"] == pytest.approx([(1 * 1 + 2 * 2) / 3])
    assert "val_loss/loss/1=1" not in history


def test_a_loss_that_is_not_finite_is_null(any_kit, tmp_path):
    run(any_kit, ValLossHook([(X * np.nan,)], curves=False), work_dir=tmp_path)
    history = json.loads((tmp_path / "val_loss/history.json").read_text())
    assert history == {"summary": {"1": {"all": None}}}


def test_the_frameworks_noise_is_fixed_too():
    import jax
    import torch

    def with_torch(model, batch):
        return model(batch).mean() + torch.rand(())

    def with_jax(model, batch, key):
        return model(batch).mean() + jax.random.uniform(key)

    for backend, loss_fn in {"torch": with_torch, "jax": with_jax}.items():
        trainer = dot_trainer(load_kit(backend), ValLossHook(ones(2), 1), lr=0.0, loss_fn=loss_fn)
        history = trainer.fit(ones(1), max_epochs=3)
        assert (len(set(history["val_loss/loss"])), len(set(history["train/loss"]))) == (1, 3)


def test_a_monitor_can_follow_it(any_kit):
    stop = EarlyStopHook("val_loss/loss", "min", patience=2)
    trainer = dot_trainer(any_kit, ValLossHook(rows(-1), every=2), stop)
    trainer.fit(ones(20), max_epochs=1)
    assert trainer.step == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter([X])}, "iterated again"),
        ({"data": (X, X)}, "ArrayLoader"),
        ({"data": []}, "empty"),
        ({"label": "../up"}, "plain file name"),
        ({"seed": -1}, "seed"),
        ({"group_by": 1.5}, "key or index"),
        ({"group_by": [0, 0]}, "two fields"),
        ({"group_by": 2}, "has 1 items"),
        ({"data": [{0: X, "kind": 1}], "group_by": "knd"}, "Did you mean 'kind'"),
        ({"group_by": lambda batch: [1, 2]}, "one label for each sample"),
    ],
)
def test_bad_options(any_kit, options, message):
    with pytest.raises(ConfigError, match=message):
        run(any_kit, ValLossHook(**{"data": [(X,)], **options}))


def test_curves_without_matplotlib(any_kit, tmp_path, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="'plots' extra"):
        dot_trainer(any_kit, ValLossHook([X], curves=True), work_dir=tmp_path)
    run(any_kit, ValLossHook([(X,)]), work_dir=tmp_path)
    assert sorted(it.name for it in (tmp_path / "val_loss").iterdir()) == ["detail", "history.json"]
