from __future__ import annotations

import json
import re
import zlib
from array import array
from binascii import b2a_base64
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from hookcore import BaseTrainer, Hook, Priority
from hookcore.checks import nowhere_to_write, whole_number
from hookcore.hooks._logging import jsonl as _jsonl
from hookcore.hooks._logging import log_tail as _log_tail

if TYPE_CHECKING:
    from hookcore import Digests

_MOST_UNREAD = 256


class FingerprintHook(Hook):
    """Records checksums of each step, so that `hookcore diff` can find where two runs start to
    differ.

    They cover the batch, the RNG state, the learning rates, the loss and each parameter. They are
    written to `fingerprints.jsonl`, and by ranks other than 0 to `fingerprints-rank-N.jsonl`.

    Args:
        every: The number of steps between two fingerprints.

    Example:
        ```python
        hook = FingerprintHook()  # afterwards: hookcore diff runs/a runs/b
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.HIGHEST  # it sees what the update has made, before a hook can edit that
    needs_weights = True
    skips_trials = True

    def __init__(
        self, every: int = 1, *, priority: float | str | None = None, name: str | None = None
    ) -> None:
        super().__init__(priority=priority, name=name)
        self.every = whole_number(f"{self.name}'s every", every)
        self._file: BinaryIO | None = None
        self._unread: list[tuple[Any, ...]] = []
        self._digests: Digests
        self._before: Any = None
        self._named: int | None = None

    def __hookcore_hook__(self, earlier: object) -> list[Hook]:
        return [self, _BeforeTheUpdate(self)]

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and trainer.work_dir is None:
            raise nowhere_to_write(self.name)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._write()
        self._open(trainer)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        if self._file is None:
            self._open(trainer)
            return
        digests = trainer.digests()  # parameters may have been added or replaced
        if digests.names != self._digests.names:
            self._write()
        self._digests = digests

    def look_before_the_update(self, trainer: BaseTrainer) -> None:
        """Checksum the weights now, so that an edit by a hook is not blamed on the optimizer."""
        if self._file is not None and (trainer.step + 1) % self.every == 0:
            self._before = self._digests.of_weights()

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        step = trainer.step
        if self._file is None or step % self.every:
            return
        digests = self._digests
        self._unread.append(
            (
                step,
                digests.of_batches(trainer.batches),
                digests.of_generators(),
                digests.of_keys(),
                digests.of_rates(),
                digests.of_loss(),
                digests.of_weights(),
                self._before,
            )
        )
        self._before = None
        if len(self._unread) >= _MOST_UNREAD:
            self._write()

    def teardown(self, trainer: BaseTrainer) -> None:
        try:
            self._write()
        finally:
            self._close()

    def _open(self, trainer: BaseTrainer) -> None:
        self._close()
        if trainer.work_dir is None:
            return
        last, resumed = trainer.step or None, trainer.resume_step
        for path in _of_ranks_that_are_gone(trainer.work_dir, trainer):
            _jsonl.open_after(path, last, resumed).close()
        suffix = f"-rank-{trainer.rank}" * (not trainer.is_main)
        self._file = _jsonl.open_after(
            trainer.work_dir / f"fingerprints{suffix}.jsonl", last, resumed
        )
        digests = self._digests = trainer.digests()
        if last is None or self._file.seek(0, 2) == 0:
            self._named = None
        if last is None:
            [weights] = _packed(digests.read([digests.of_weights()]))
            start = {"weights": weights, "random": digests.of_generators()}
            [keys] = map(_field_of_keys, digests.read_keys([digests.of_keys()]))
            line = f'{{"step": 0{self._new_names()}{keys}, {json.dumps(start)[1:]}\n'
            _log_tail.append(self._file, line.encode())

    def _new_names(self) -> str:
        digests = self._digests
        names = f'{json.dumps(list(digests.names))}, "method": "{digests.method}"'
        before, self._named = self._named, zlib.crc32(names.encode())
        return "" if before == self._named else f', "names": {names}'

    def _write(self) -> None:
        unread, self._unread = self._unread, []
        if self._file is None or not unread:
            return
        steps, batches, generators, keys, rates, losses, after, before = zip(*unread, strict=True)
        read, names = self._digests.read, self._new_names()
        earlier = iter(_packed(read([it for it in before if it is not None])))
        texts = {it: _fields_of_rates(it) for it in set(rates)}  # printing a float is slow
        columns = zip(
            steps,
            chain([names], repeat("")),
            ("" if it is None else f', "weights": "{next(earlier)}"' for it in before),
            map(zlib.crc32, map(partial(array, "Q"), read(batches))),
            generators,
            map(_field_of_keys, self._digests.read_keys(keys)),
            map(texts.__getitem__, rates),
            self._digests.read_losses(losses),
            _packed(read(after)),
            strict=False,
        )
        # Not through `json`, which would take longer than the digests themselves.
        lines = [
            f'{{"step": {step}{new}{weights}, "batch": {batch}, "random": [{a}, {b}, {c}]{key}, '
            f'{rate}, "loss": "{loss}", "update": "{update}"}}\n'
            for step, new, weights, batch, (a, b, c), key, rate, loss, update in columns
        ]
        _log_tail.append(self._file, "".join(lines).encode())

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def state_dict(self) -> dict[str, Any]:
        self._write()  # a resumed run does not repeat the steps before its checkpoint
        return {"names": self._named}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._write()
        self._named = state["names"]


class _BeforeTheUpdate(Hook):
    """Runs after all others, and only if there is a hook that hookcore does not know."""

    priority = 1e9
    skips_trials = True

    def __init__(self, hook: FingerprintHook) -> None:
        super().__init__(name=f"{hook.name}, last")
        self._hook, self._is_needed = hook, True

    def after_init(self, trainer: BaseTrainer) -> None:
        self._is_needed = any(
            not type(it).__module__.startswith("hookcore.hooks.") for it in trainer.hooks
        )

    def get_triggered_stages(self) -> list[str]:
        return ["after_init", *["before_train_iter"] * self._is_needed]

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        self._hook.look_before_the_update(trainer)


def _field_of_keys(digest: int | None) -> str:
    return "" if digest is None else f', "keys": {digest}'


def _fields_of_rates(rates: tuple[float | None, ...]) -> str:
    """A checksum only if they differ, since groups of one rate train as a single group does."""
    first = f'"lr": "{rates[0]}"'
    return first if len(set(rates)) == 1 else f'{first}, "lrs": {zlib.crc32(str(rates).encode())}'


def _packed(rows: list[list[int]]) -> list[str]:
    """For each row one checksum of all, then two bytes for each, which are enough to name it."""
    words = [array("Q", it).tobytes() for it in rows]
    return [
        f"{zlib.crc32(it):08x} {b2a_base64(array('H', it)[::4], newline=False).decode()}"
        for it in words
    ]


def _of_ranks_that_are_gone(folder: Path, trainer: BaseTrainer) -> list[Path]:
    found = folder.glob("fingerprints-rank-*.jsonl") if trainer.is_main else ()
    ranks = {it: re.search(r"\d+", it.name) for it in found}
    return [path for path, rank in ranks.items() if rank and int(rank[0]) >= trainer.world_size]
