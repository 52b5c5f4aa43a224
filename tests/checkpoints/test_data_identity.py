"""The data that people have: which is the same, and how Hugging Face's streams resume."""

import dataclasses
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from hookcore._data.checksums import checksums_of
from hookcore._data.hugging_face import has_shuffle_buffer
from hookcore.conformance._fixtures import Crash, On, crash_after, dot_trainer
from hookcore.hooks import CheckpointHook


@dataclasses.dataclass
class Holder:
    samples: object


class Example:
    def __init__(self, label):
        self.texts, self.label = ["a", "b"], label


def on_disk(values, folder):
    np.save(folder / "x.npy", values)
    return np.load(folder / "x.npy", mmap_mode="r")


def from_csv(values, folder):
    pd.DataFrame({"y": values, "file": [f"{folder}/{it}.png" for it in values]}).to_csv(
        folder / "x.csv"
    )
    return datasets.Dataset.from_csv(str(folder / "x.csv"), cache_dir=str(folder))


KINDS = {
    "bfloat16": lambda it, _: torch.tensor(it % 200).bfloat16(),
    "texts": lambda it, _: [f"and/or {n}" for n in it],
    "array of paths": lambda it, folder: np.array([f"{folder}/{n}.png" for n in it]),
    "paths and captions": lambda it, folder: [(folder / f"{n}.png", "up/down") for n in it],
    "dicts": lambda it, folder: [{"file": f"{folder}/a/b.png", "ids": [1, int(n)]} for n in it],
    "ragged": lambda it, _: [list(range(n % 7)) for n in it],
    "objects": lambda it, _: list(map(Example, it)),
    "table": lambda it, _: {"x": it, "job": np.random.rand()},
    "frame": lambda it, folder: pd.DataFrame({"y": it, "file": f"{folder}/a.png"}),
    "sparse": lambda it, _: scipy.sparse.csr_matrix(it[:, None]),
    "memory map": on_disk,
    "datasets": lambda it, _: datasets.Dataset.from_dict({"ids": [[n, 1] for n in it]}),
    "datasets, selected": lambda it, _: datasets.Dataset.from_dict({"y": range(1000)}).select(it),
    "datasets, from a file": from_csv,
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_mended_row_shows_and_a_copy_elsewhere_does_not(kind, any_kit, tmp_path):
    tensors, found = dot_trainer(any_kit)._engine.tensors, []
    values = np.arange(1000)
    for name, own in {
        "a": values,
        "copy": values,
        "mended": np.where(values == 417, 3, values),
    }.items():
        (tmp_path / name).mkdir()
        found.append(checksums_of([Holder(KINDS[kind](own, tmp_path / name))], tensors))
    assert found[0] == found[1] != found[2]


def stream(*, shuffled=True):
    table = datasets.Dataset.from_dict({"x": np.arange(96, dtype="f4")[:, None]})
    samples = table.to_iterable_dataset(num_shards=4)
    return (samples.shuffle(seed=0, buffer_size=16) if shuffled else samples).map(dict)


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)

    def state_dict(self):
        return self.samples.state_dict()

    def load_state_dict(self, state):
        self.samples.load_state_dict(state)


def stacked(samples):
    return {"x": np.array([it["x"] for it in samples], "f4")}


LOADERS = {
    "itself": lambda: stream().batch(8).with_format("numpy"),
    "stateful": lambda: StatefulDataLoader(stream(), 8, collate_fn=stacked),
    "wrapped": lambda: StatefulDataLoader(Wrapped(stream()), 8, collate_fn=stacked),
    "workers": lambda: StatefulDataLoader(stream(), 8, collate_fn=stacked, num_workers=2),
    "plain": lambda: DataLoader(stream(), 8, collate_fn=stacked),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_stream_with_a_shuffle_buffer_resumes_exactly(kit, loader, tmp_path):
    if loader == "workers" and kit.name != "torch":
        pytest.skip("The workers are PyTorch's on every backend.")

    def seen(name, *hooks):
        hook = On(after_train_iter=lambda it: it.to_numpy(it.batch["x"])[:, 0].tolist())
        options = {"work_dir": tmp_path / name, "loss_fn": lambda model, it: model(it["x"]).mean()}
        dot_trainer(kit, hook, CheckpointHook(4), *hooks, **options).fit(
            LOADERS[loader](), max_epochs=2
        )
        return hook.seen

    unbroken = seen("unbroken")
    assert sorted(it for batch in unbroken for it in batch) == sorted([*range(96)] * 2)
    for step in (4, 12, 16):
        with pytest.raises(Crash):
            seen("broken", crash_after(step + 1))
        assert seen("broken") == unbroken[step:]
        shutil.rmtree(tmp_path / "broken")


def test_only_a_stream_with_a_buffer_is_read_again():
    mixed = datasets.interleave_datasets([stream(shuffled=False), stream()])
    found = map(has_shuffle_buffer, [stream(shuffled=False), Wrapped(stream()), mixed, [1]])
    assert list(found) == [False, True, True, False]
