"""The position in the data comes back, with the loaders that people have."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, Hook
from hookcore.conformance._expect import equal, expect, raises, warns
from hookcore.conformance._fixtures import Crash, On, crash_after, dot_trainer, rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._replay import check_data_resumes
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.loaders import ids_of
from hookcore.hooks import CheckpointHook


class Samples:
    """Sample `i` is `[i]`, plus noise below 1 if asked for. Reads leave a mark in `log`."""

    def __init__(self, count: int, *, noisy: bool = False, log: Path | None = None) -> None:
        self.count, self.noisy, self.log = count, noisy, log

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        if self.log is not None:
            with self.log.open("a") as file:
                file.write(f"{index}\n")
        noise = (np.random.random() + random.random()) / 3 if self.noisy else 0
        return np.array([index + noise], np.float32)


def _check_native_loader(kit: Kit, folder: Path, workers: int) -> None:
    noisy = kit.loader_is_seeded

    def loader() -> Any:
        return kit.loader(Samples(6, noisy=noisy), 2, shuffle=True, workers=workers)

    seen = check_data_resumes(kit, folder, loader)
    equal([sorted(map(int, it)) for it in (seen[:6], seen[6:])], [list(range(6))] * 2, "the ids")
    if noisy:
        equal(len({round(it % 1, 5) for it in seen}), 12, "the number of different noises")


@about("data")
def a_native_loader(kit: Kit, folder: Path) -> None:
    _check_native_loader(kit, folder, 0)


@about("data")
def a_native_loader_with_workers(kit: Kit, folder: Path) -> None:
    _check_native_loader(kit, folder, 2)


@about("data")
def skipped_samples_are_not_read(kit: Kit, folder: Path) -> None:
    for workers in (0, 2):
        seen = On(after_train_iter=lambda trainer: trainer.to_numpy(trainer.batch)[:, 0].tolist())
        log = folder / f"reads-{workers}"
        options: dict[str, Any] = {"work_dir": folder / str(workers), "seed": 0}
        first = dot_trainer(kit, seen, lr=0.0, **options)
        first.fit(kit.loader(Samples(1000), 10, shuffle=True, workers=workers), max_iters=90)
        consumed = {int(it) for batch in seen.seen for it in batch}
        loader = kit.loader(Samples(1000, log=log), 10, shuffle=True, workers=workers)
        dot_trainer(kit, lr=0.0, **options).fit(loader, max_epochs=1)
        read = sorted(map(int, log.read_text().split()))
        equal(read, sorted(set(range(1000)) - consumed), f"the samples read by {workers} workers")


class _Shuffled:
    """A stream that shuffles with the global generator and adds noise with its own."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def __iter__(self) -> Iterator[Any]:
        for index in np.random.permutation(3):
            yield np.array([[index + self.generator.random() / 2 + random.random() / 2]], "f4")


class _Resumable:
    """A loader that knows its place, and refuses to give a batch twice."""

    given = starts_at = 0

    def __iter__(self) -> Iterator[Any]:
        start, self.starts_at = self.starts_at, 0
        for _ in range(start, 3):
            self.given += 1
            yield rows(self.given)[0]

    def state_dict(self) -> dict[str, int]:
        return {"given": self.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.given = state["given"]
        self.starts_at = (self.given - 1) % 3 + 1 if self.given else 0


def _with_and_without_looking_ahead(kit: Kit, folder: Path, data: Callable[[], Any]) -> Any:
    looking_ahead = partial(On, before_train_iter=Hook().end_of_epoch)
    check_data_resumes(kit, folder / "ahead", data, looking_ahead)
    return check_data_resumes(kit, folder, data)


@about("data")
def a_plain_stream_is_replayed(kit: Kit, folder: Path) -> None:
    seen = _with_and_without_looking_ahead(kit, folder, _Shuffled)
    equal(sorted(map(int, seen)), [0, 0, 1, 1, 2, 2], "the ids")


class _Carrying:
    """Each pass shuffles its rows and its indices further, and counts itself."""

    def __init__(self) -> None:
        self.rows, self.indices, self.passes = rows(0, 1, 2, 3), np.arange(4), 0

    def __iter__(self) -> Iterator[Any]:
        self.passes += 1
        random.Random(self.passes).shuffle(self.rows)
        np.random.default_rng(self.passes).shuffle(self.indices)
        return (self.rows[at] + 10 * self.passes for at in self.indices)


@about("data")
def counters_and_shuffled_lists_are_carried_over(kit: Kit, folder: Path) -> None:
    plain = _Carrying()
    wanted = [float(batch[0, 0]) for _ in range(2) for batch in plain]
    equal(_with_and_without_looking_ahead(kit, folder, _Carrying), wanted, "the samples")


@about("data")
def a_loader_with_state(kit: Kit, folder: Path) -> None:
    equal(_with_and_without_looking_ahead(kit, folder, _Resumable), [1, 2, 3, 4, 5, 6])


@about("data")
def samplers_are_given_the_epoch(kit: Kit, folder: Path) -> None:
    class Dataset:
        epoch = -1

        def set_epoch(self, epoch: int) -> None:
            self.epoch = epoch

    class Loader:
        def __init__(self) -> None:
            self.dataset = Dataset()

        def __iter__(self) -> Iterator[Any]:
            return iter(rows(self.dataset.epoch, self.dataset.epoch))

    equal(check_data_resumes(kit, folder, Loader), [0, 0, 1, 1])


class _Unseeded:
    def __iter__(self) -> Iterator[Any]:
        return iter(rows(*np.random.default_rng().random(4)))


@about("data")
def changed_data_gets_one_warning(kit: Kit, folder: Path) -> None:
    cases: list[tuple[Any, Any, str]] = [
        (ArrayLoader(ids_of(8), 2), ArrayLoader(ids_of(8), 1), "batch size was 2 and is 1"),
        (_Unseeded(), _Unseeded(), "does not start this epoch"),
    ]
    for index, (before, after, cause) in enumerate(cases):
        options: dict[str, Any] = {"work_dir": folder / str(index)}
        with raises(Crash):
            dot_trainer(kit, CheckpointHook(1), crash_after(2), **options).fit(before, max_epochs=1)
        trainer = dot_trainer(kit, **options)
        with warns(cause):
            trainer.fit(after, max_epochs=1)
        expect(trainer.step > 2, "the run did not go on")
