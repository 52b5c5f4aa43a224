"""Probes: what is written, when, and what it costs when nothing is."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, ProbeData, UnsupportedError
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Transfers,
    crash_after,
    dot_trainer,
    ones,
    rows,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook, ProbeDataHook


def _probes(folder: Path) -> Any:
    return json.loads((folder / "meta.json").read_text())["probes"]


def _array(folder: Path, name: str) -> Any:
    return np.load(folder / _probes(folder)[name]["values"][0])


def _names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _with_outputs(model: Any, batch: Any) -> dict[str, Any]:
    return {"loss": model(batch).mean(), "each": model(batch), "input": batch}


def _trainer(kit: Kit, folder: Path, *hooks: Any, **options: Any) -> BaseTrainer:
    return dot_trainer(kit, *hooks, loss_fn=_with_outputs, work_dir=folder, **options)


@scenario
def tensors_are_written_as_they_were_when_offered(kit: Kit, folder: Path) -> None:
    def offer(trainer: BaseTrainer) -> None:
        trainer.probe("w", trainer.model.w[...] if trainer.backend == "jax" else trainer.model.w)
        trainer.probe("nested", {"step": trainer.step, "text": "é", "half": kit.tensor(0.5)})

    hook = ProbeDataHook(every=2, save_last=True)
    trainer = dot_trainer(kit, On(before_train_iter=offer), hook, work_dir=folder / "run")
    trainer.fit(ones(5), max_epochs=1)
    written = (folder / "run").rename(folder / "moved") / "train_probe"
    equal(_names(written), ["step-2", "step-4", "step-last"], "the folders")
    close(_array(written / "step-2", "w"), [-0.1], "w before update 2")
    close(_array(written / "step-last", "w"), [-0.3], "w before update 4")
    equal(_probes(written / "step-4")["nested"]["values"], [{"step": 3, "text": "é", "half": 0.5}])


@scenario
def a_probe_that_is_not_due_is_not_transferred(kit: Kit, folder: Path) -> None:
    offer = On(after_train_iter=lambda it: it.probe("batch", ProbeData([it.batch])))
    _trainer(kit, folder, offer, spy := Transfers(), ProbeDataHook(every=4)).fit(
        ones(9), max_epochs=1
    )
    equal(spy.steps, {4, 8}, "the steps with a transfer")


@scenario
def outputs_become_probes(kit: Kit, folder: Path) -> None:
    trainer = _trainer(kit, folder, ProbeDataHook(every=2), w=[1.0])
    trainer.fit(rows(1, 2, size=2), rows(3, 4, size=2), max_epochs=1)
    trainer.evaluate(rows(5, size=2), name="test")
    equal(sorted(_probes(folder / "train_probe/step-2")), ["each", "input"], "the probes")
    close(_array(folder / "train_probe/step-2", "each"), [0.9 * 2] * 2, "training's output")
    close(_array(folder / "val_probe/step-2", "each"), [0.7 * 3] * 2, "the first batch's output")
    close(_array(folder / "test_probe/step-2", "each"), [0.7 * 5] * 2, "the test's output")


@scenario
def a_prediction_writes_its_latest_probes(kit: Kit, folder: Path) -> None:
    offer = On(after_predict_iter=lambda it: it.probe("last", kit.tensor([it.inner_iter])))
    dot_trainer(kit, offer, ProbeDataHook(), work_dir=folder).predict(ones(3))
    equal(_array(folder / "predict_probe/step-0", "last").tolist(), [2], "the probe")


@scenario
def an_output_can_be_an_image(kit: Kit, folder: Path) -> None:
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise UnsupportedError("Images need the extra 'probes'.") from None
    hook = ProbeDataHook(every=1, outputs={"input": "image"})
    trainer = _trainer(kit, folder, hook, w=[0.0, 0.0])
    trainer.fit([np.array([[0, 0.2], [1, 7]], np.float32)], max_epochs=1)
    written = folder / "train_probe/step-1"
    equal(list(_probes(written)), ["input"], "the probes")
    with Image.open(written / _probes(written)["input"]["files"][0]["path"]) as image:
        equal(np.asarray(image).tolist(), [[0, 51], [255, 255]], "the pixels")


@scenario
def counts_and_files_survive_a_resume(kit: Kit, folder: Path) -> None:
    def run(name: str, *more: Any) -> None:
        offer = On(after_train_iter=lambda trainer: trainer.probe(name, trainer.batch))
        probes = ProbeDataHook(every=2, save_last=True, outputs={"input": "counts"})
        hooks = offer, probes, CheckpointHook(every=3, background=False), *more
        _trainer(kit, folder, *hooks).fit(rows(1, 1, 2, 1, 3, 1, size=2), max_epochs=1)

    with raises(Crash):
        run("first", crash_after(5))
    run("second")
    written = folder / "train_probe"
    equal(_names(written / "step-2"), ["first", "meta.json"], "the step before the checkpoint")
    equal(_names(written / "step-4"), ["meta.json", "second"], "the step written again")
    equal(_probes(written / "step-4")["input"]["counts"], {"1.0": 6, "2.0": 2}, "counts at 4")
    shares = {"1.0": 8 / 12, "2.0": 2 / 12, "3.0": 2 / 12}
    close(_probes(written / "step-last")["input"]["shares"], shares, "shares at 6")


def _offer_by_rank(kit: Kit, rank: int, folder: Path) -> None:
    def offer(trainer: BaseTrainer) -> None:
        trainer.probe(f"only{rank}", trainer.batch)
        trainer.probe("seen", ProbeData(["both", rank], view_distribute=True))

    hook = ProbeDataHook(every=2, outputs={"each": "array", "input": "counts"})
    trainer = _trainer(kit, folder, On(after_train_iter=offer), hook, lr=0.0, w=[2.0])
    trainer.fit(rows(1, 2, 3, 4), rows(5), max_epochs=1)


@scenario
def ranks_may_offer_different_names(kit: Kit, folder: Path) -> None:
    on_ranks(kit, _offer_by_rank, folder)
    written = folder / "train_probe/step-2"
    probes = _probes(written)
    for rank in (0, 1):
        equal(probes[f"only{rank}"]["ranks"], [rank], "the ranks")
        equal(_array(written, f"only{rank}").tolist(), [[3.0 + rank]], "a rank's batch")
    equal(probes["seen"]["counts"], {"both": 4, "0": 2, "1": 2}, "the hook's counts")
    equal(probes["input"]["counts"], dict.fromkeys(["1.0", "2.0", "3.0", "4.0"], 1), "the counts")
    each = np.concatenate([np.load(written / path) for path in probes["each"]["values"]])
    equal(each.tolist(), [6.0, 8.0], "the outputs of both ranks")
    equal(_probes(folder / "val_probe/step-2")["each"]["ranks"], [0], "the ranks with a batch")
