"""Hugging Face's folders, and the hooks for any model that has its methods."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from hookcore import BaseTrainer, CheckpointError, ConfigError, Hook
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    On,
    dot_trainer,
    layers,
    mean_output,
    ones,
    pair_trainer,
    pair_values,
    samples,
    scores,
    squared_error,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import (
    EarlyStopHook,
    GenerateHook,
    ModelEmaHook,
    ProbeDataHook,
    SavePretrainedHook,
)


class Digits:
    """A tokenizer of texts such as "1 2 3 4"."""

    def __call__(self, text: str, return_tensors: str) -> dict[str, Any]:
        array = np.array([text.split()], "f4")
        if return_tensors == "np":
            return {"x": array}
        framework = __import__({"pt": "torch", "pd": "paddle"}[return_tensors])
        return {"x": (getattr(framework, "to_tensor", None) or framework.tensor)(array)}

    def decode(self, numbers: list[float], skip_special_tokens: bool) -> str:
        return " ".join(f"{it:.4f}" for it in numbers)

    def save_pretrained(self, folder: str) -> None:
        Path(folder, "tokenizer.txt").write_text("digits")


def _with_methods(kit: Kit, model: Any) -> Any:
    def save_pretrained(self: Any, folder: str) -> None:
        Path(folder, "w.txt").write_text(repr(float(self(kit.tensor(ones(1)[0]))[0])))

    def generate(self: Any, x: Any, noise: float = 0.0) -> Any:
        return self(x) + noise * (random.random() + np.random.random())

    kind: Any = type(model)
    methods = {"save_pretrained": save_pretrained, "generate": generate}
    object.__setattr__(model, "__class__", type(kind)(kind.__name__, (kind,), methods))
    return model


def _saving(kit: Kit, folder: Path | None, *hooks: Hook) -> BaseTrainer:
    model = _with_methods(kit, kit.dot([0.0]))
    hooks = (SavePretrainedHook(Digits()), *hooks)
    optimizer = kit.optimizer(model, "sgd", 0.1)
    return kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=folder)


def _saved(folder: Path) -> float:
    equal((folder / "tokenizer.txt").read_text(), "digits")
    return float((folder / "w.txt").read_text())


@scenario
def the_saved_model_is_the_scored_one(kit: Kit, folder: Path) -> None:
    best = EarlyStopHook("val/score", "min", restore_best=True)
    cases: dict[str, tuple[list[Hook], float]] = {
        "plain": ([], -0.2),
        "average": ([ModelEmaHook(0.5)], -0.125),
        "unused average": ([ModelEmaHook(0.5, evaluate=False)], -0.2),
        "best average": ([ModelEmaHook(0.5), scores([1, 2]), best], -0.05),
    }
    for name, (hooks, wanted) in cases.items():
        _saving(kit, folder / name, *hooks).fit(ones(1), ones(1), max_epochs=2)
        close(_saved(folder / name / "pretrained"), wanted, name)


@scenario
def saving_changes_nothing_and_loses_nothing(kit: Kit, folder: Path) -> None:
    (folder / "pretrained").mkdir()
    (folder / "pretrained/notes.txt").write_text("mine")
    for _ in range(2):
        trainer = _saving(kit, folder, ModelEmaHook(0.5))
        trainer.fit(ones(1), max_epochs=2)
    close([w_of(trainer), trainer.evaluate(ones(1))["val/loss"]], [-0.2, -0.125], "w and its EMA")
    equal([it.read_text() for it in folder.glob("set-aside/*pretrained/*")], ["mine"])
    _saving(kit, folder).fit(ones(1), max_epochs=1, resume="restart")
    close([_saved(folder / it) for it in ("previous-1/pretrained", "pretrained")], [-0.125, -0.1])


def _save_on_a_rank(kit: Kit, rank: int, folder: Path) -> float:
    _saving(kit, folder, ModelEmaHook(0.5)).fit(ones(2), max_epochs=2)
    return _saved(folder / "pretrained")


@scenario
def all_ranks_find_the_saved_model(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _save_on_a_rank, folder), [-0.125] * 2)


@scenario
def another_model_is_refused_before_training(kit: Kit, folder: Path) -> None:
    for hook in (SavePretrainedHook(), GenerateHook("1", Digits())):
        with raises(ConfigError, hook.name, "save_pretrained|generate"):
            dot_trainer(kit, hook, work_dir=folder).fit(ones(1), max_epochs=1)
    with raises(ConfigError, "nowhere to write"):
        _saving(kit, None).fit(ones(1), max_epochs=1)


@scenario
def generating_changes_nothing(kit: Kit, folder: Path) -> None:
    def run(work_dir: Path, *hooks: Hook) -> tuple[Any, ...]:
        model = _with_methods(kit, kit.mlp(layers(4, 8, 2), dropout=0.5, batchnorm=True))
        optimizer = kit.optimizer(model, "sgd", 0.1)
        options = {"hooks": [ModelEmaHook(0.5), *hooks], "work_dir": work_dir, "seed": 0}
        trainer = kit.trainer(model, optimizer, squared_error, **options)
        trainer.fit([samples(8)] * 2, max_epochs=2)
        return trainer, trainer.get_weights(), random.random(), np.random.random()

    heard = On(on_probe=lambda it, name, texts: (it.step, name, texts))
    hooks = GenerateHook(["1 2 3 4"], Digits(), 2), GenerateHook("1 2 3 4", Digits(), 3, noise=1)
    trainer, *found = run(folder / "with", *hooks, heard, ProbeDataHook(4))
    equal(found, run(folder / "without")[1:], "the weights and the next draws")
    names = [(2, "generated"), (3, "generated-2"), (4, "generated")]
    equal([it[:2] for it in heard.seen], names, "the probes")
    [scored] = trainer.predict([np.array([[1, 2, 3, 4]], "f4")])
    close(np.array(heard.seen[-1][2][0].split(), float), scored[0], "the text", tolerance=1e-4)
    for step, name, texts in heard.seen:
        meta = json.loads((folder / f"with/train_probe/step-{step}/meta.json").read_text())
        equal(meta["probes"][name]["values"], [texts], "what was written")


@scenario
def a_sharded_folder_loads(kit: Kit, folder: Path) -> None:
    def index(**places: str) -> None:
        named = {f"{name}.w": it for name, it in places.items()}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": named}))

    for name, value in {"a": 1, "b": 2}.items():
        save_file({f"{name}.w": np.array([value], "f4")}, folder / f"{name}.safetensors")
    trainer = pair_trainer(kit)
    for shard, fault in {"../b": "unsafe", "c": "not whole", "a": "lacks b.w"}.items():
        index(a="a.safetensors", b=f"{shard}.safetensors")
        with raises(CheckpointError, fault):
            trainer.load_weights(folder)
    expect(pair_values(trainer) == [0, 0], "A refusal has changed the model.")
    index(a="a.safetensors", b="b.safetensors")
    trainer.load_weights(folder)
    equal(pair_values(trainer), [1, 2])
    with raises(CheckpointError, "no name fits", r"\A(?!.*strict)"):
        dot_trainer(kit).load_weights(folder, strict=False)
