"""The data that people have: which is the same, and how Hugging Face's streams resume."""

import array
import collections
import dataclasses
import io
import itertools
import multiprocessing
import os
import random
import shutil
import threading
import types
import weakref

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from hookcore._data.checksums import checksums_of
from hookcore._data.holdings import datasets_in
from hookcore._data.hugging_face import has_shuffle_buffer
from hookcore.conformance._fixtures import Crash, On, crash_after, dot_trainer
from hookcore.hooks import CheckpointHook


@dataclasses.dataclass
class Holder:
    samples: object

    def __iter__(self):
        return iter(self.samples)


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


def nested(value, depth):
    for _ in range(depth):
        value = {"turns": [value]}
    return value


def chained(values):
    """Each record refers to the next and to the one before, and the list holds only the first."""
    records = [types.SimpleNamespace(label=int(it)) for it in values]
    for before, after in itertools.pairwise(records):
        before.next, after.previous = after, before
    return records[:1]


def in_any_order(pairs):
    return dict(random.sample(pairs, len(pairs)))


def from_hdf5(values, folder):
    file = h5py.File(folder / "x.h5", "w")
    file["group/x"] = values
    return file


class Example:
    def __init__(self, label):
        self.texts, self.label = ["a", "b"], label


def csv_stream(values, folder):
    name = "a.csv" if values[417] == 417 else "b.csv"
    pd.DataFrame({"y": values}).to_csv(folder / name)
    files = {"train": [str(folder / name)]}
    return datasets.IterableDataset.from_csv(files, cache_dir=str(folder))["train"].map(dict)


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
    "datasets, a stream of files": csv_stream,
    "datasets, a stream of a table": lambda it, _: (
        datasets.Dataset.from_dict({"y": it}).to_iterable_dataset(2).shuffle(seed=0)
    ),
    "Arrow": lambda it, folder: pa.table({"y": it, "file": [f"{folder}/a.png"] * len(it)}),
    "HDF5": from_hdf5,
    "a subset under any name": lambda it, _: Subset(TensorDataset(torch.ones(1000)), it.tolist()),
    "a loader": lambda it, _: DataLoader(TensorDataset(torch.tensor(it))),
    "many datasets": lambda it, _: [Subset(Holder(own), [0]) for own in it.reshape(100, 10)],
    "an object with slots": lambda it, _: Slotted(it),
    "a namespace": lambda it, _: types.SimpleNamespace(x=it, gpus=[random.random()], name="a"),
    "nested tables": lambda it, _: {"train": {"x": it}, "gpus": [random.random()], "name": "a"},
    "labels by file": lambda it, folder: in_any_order(
        [(f"{folder}/{at}.png", int(n)) for at, n in enumerate(it)]
    ),
    "a set": lambda it, _: {f"id {n}" for n in it},
    "a deque": lambda it, _: collections.deque(it.tolist()),
    "an array of the standard library": lambda it, _: array.array("i", it),
    "a corpus": lambda it, _: "/".join(map(str, it)),
    "bytes": lambda it, _: it.tobytes(),
    "deep records": lambda it, _: [nested(int(n), 12) for n in it],
    "a chain of records": lambda it, _: chained(it),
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


def test_options_tools_and_secrets_are_no_data(any_kit):
    def of_a_new_job():
        job = random.random()
        holder = Holder(np.arange(4))
        holder.args = {f"option {at}": at for at in range(30)} | {"job": str(job), "gpus": [job]}
        holder.model, holder.worker = torch.nn.Linear(40, 40), threading.Thread()
        holder.url, holder.api_key = f"https://a.b/c?sig={job}" + "0" * 2000, f"{job}" * 200
        holder.environment, holder.own = os.environ, {**os.environ, "JOB": str(job)}
        holder.archive, holder.shared = np.load(io.BytesIO(empty.getvalue())), manager.dict()
        holder.by_url = {"s3://me:hunter22@bucket": [1]}
        return checksums_of([holder], dot_trainer(any_kit)._engine.tensors)

    np.savez(empty := io.BytesIO())
    with multiprocessing.get_context("spawn").Manager() as manager:
        found = of_a_new_job()
        assert found == of_a_new_job()
    assert list(found) == ["Holder.samples", "Holder.by_url.s3://me:***@bucket"]


def test_looking_for_datasets_runs_none_of_their_code():
    class Lazy(collections.abc.Mapping):
        __getitem__ = __iter__ = __len__ = lambda *_: pytest.fail("it was asked")

    inner = Holder(Lazy())
    inner.gone = weakref.proxy(Example(0))
    assert list(map(type, datasets_in(Holder(inner)))) == [Holder, Holder, Lazy]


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


def test_a_stream_is_the_same_data_at_any_world_size_and_position(any_kit):
    tensors, found = dot_trainer(any_kit)._engine.tensors, []
    for world_size in (1, 2, 4):
        share = split_dataset_by_node(stream(), world_size - 1, world_size)
        found.append(checksums_of([share], tensors))
        next(iter(share))
        found.append(checksums_of([share], tensors))
    assert found[0]
    assert all(it.items() >= found[0].items() for it in found)


def test_only_a_stream_with_a_buffer_is_read_again():
    mixed = datasets.interleave_datasets([stream(shuffled=False), stream()])
    found = map(has_shuffle_buffer, [stream(shuffled=False), Wrapped(stream()), mixed, [1]])
    assert list(found) == [False, True, True, False]


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("kind", [list, tuple, collections.deque])
def test_a_list_that_draws_as_it_is_read_is_read_only_for_training(kit, tmp_path, kind, is_held):
    class Shuffling(kind):
        def __iter__(self):
            return iter(generator.sample(list(super().__iter__()), len(self)))

    class Sized(Holder):
        def __len__(self):
            return len(self.samples)

    generator, plain, seen = random.Random(0), random.Random(0), []
    batches = Shuffling(np.full((1, 1), it, "f4") for it in range(8))
    hook = On(after_train_iter=lambda it: seen.append(int(it.batch[0, 0])))
    data = Sized(batches) if is_held else batches
    dot_trainer(kit, hook, work_dir=tmp_path).fit(data, max_epochs=2)
    assert seen == plain.sample(range(8), 8) + plain.sample(range(8), 8)
