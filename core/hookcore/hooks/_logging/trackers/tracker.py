"""What the hooks for experiment trackers share: a tracker can add a value, but not take it back."""

from __future__ import annotations

import hashlib
import json
import logging
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every
from hookcore.checks import warn, without_secrets
from hookcore.hooks._logging.logger import LoggerHook, Row
from hookcore.hooks._logging.trackers.courier import Courier
from hookcore.tools import is_pruning, place_aside, replacing

_log = logging.getLogger("hookcore")

_PATIENCE_AT_THE_END = 20.0
_PATIENCE_AT_A_SAVE = 0.5


class TrackerHook(LoggerHook):
    """Sends each metric once for each step, to one tracked run for each run of training.

    Which tracked run that is, and how far it has got, is kept in a file beside the checkpoints
    and not in them, since a resume or a rollback does not undo what has been sent.
    """

    def __init__(
        self, every: int | str | Every | None, *, priority: float | str | None, name: str | None
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self.run_id: str | None = None
        """The tracker's id of the run, on rank 0, once training has begun."""
        self._has_place = self._is_connected = False
        self._outcome = "failed"
        self._record = _new_record()
        self._courier: Courier
        self._queued_step = 0
        self._has_warned = self._is_behind = False

    def _connect(self, trainer: BaseTrainer, run_id: str | None) -> str:
        """Go on with `run_id`, or start a run. Return its id."""
        raise NotImplementedError

    def _acceptable(self, name: str) -> str:
        raise NotImplementedError

    def _send(self, step: int, row: Row) -> None:
        raise NotImplementedError

    def _note(self, name: str, text: str) -> None:
        raise NotImplementedError

    def _disconnect(self, outcome: str) -> None:
        """End the tracked run as "finished", "interrupted" or "failed"."""
        raise NotImplementedError

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        if not self._has_place:
            return
        with random_state_kept():
            if not self._is_connected:  # a rollback leaves it connected
                self._record = self._earlier_record(trainer)
                self.run_id = self._connect(trainer, self._record["run id"])
                self._is_connected, self._outcome = True, "failed"
                self._record.update({"run id": self.run_id, "of run": trainer.run_id})
                self._queued_step = max(self._record["last steps"].values(), default=0)
                self._save_record(trainer)
                self._courier = Courier(partial(self._save_record, trainer))
                self._has_warned = self._is_behind = False
            self._explain_overlap(trainer)

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._is_connected:
            named = {self._acceptable(name): row[name] for name in row}
            self._courier.add(partial(self._send_what_is_new, step, named))
            self._queued_step = max(self._queued_step, step)
            self._warn_of_an_outage()

    def state_dict(self) -> dict[str, Any]:
        # A resumed run does not repeat the rows before its checkpoint, so they should be out.
        if self._is_connected:
            patience = 0.0 if self._is_behind else _PATIENCE_AT_A_SAVE
            self._is_behind = not self._courier.catch_up(patience, tries_again=False)
        return super().state_dict()

    def after_run(self, trainer: BaseTrainer) -> None:
        super().after_run(trainer)
        self._outcome = "finished"

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        if is_pruning(error):
            self._outcome = "finished"
        else:
            self._outcome = "failed" if isinstance(error, Exception) else "interrupted"

    def teardown(self, trainer: BaseTrainer) -> None:
        try:
            super().teardown(trainer)
        finally:
            if self._is_connected:
                self._finish(trainer)

    def _finish(self, trainer: BaseTrainer) -> None:
        self._is_connected, courier = False, self._courier
        courier.add(partial(self._disconnect, self._outcome))
        self._warn_of_an_outage()
        courier.catch_up(_PATIENCE_AT_THE_END, tries_again=True)
        if lost := courier.close():
            why = (
                without_secrets(str(courier.fault or ""))
                or f"no answer for {_PATIENCE_AT_THE_END:g} s"
            )
            warn(f"{self.name} could not end the tracked run, and lost {lost - 1} rows: {why}")

    def _send_what_is_new(self, step: int, row: Row) -> None:
        sent = self._record["last steps"]
        if new := {name: it for name, it in row.items() if step > sent.get(name, -1)}:
            self._send(step, new)
            sent.update(dict.fromkeys(new, step))

    def _warn_of_an_outage(self) -> None:
        fault, had_warned = self._courier.fault, self._has_warned
        self._has_warned = fault is not None
        if fault is not None and not had_warned:
            why = without_secrets(str(fault))
            warn(f"{self.name} cannot send, so it keeps the rows to try again later: {why}")

    def _explain_overlap(self, trainer: BaseTrainer) -> None:
        first, last = trainer.step + 1, self._queued_step
        if last < first:
            return
        _log.info("%s has sent up to step %d already, and continues from there.", self.name, last)
        # After a plain resume the values come out the same.
        if trainer.rolled_back_from is not None or trainer.has_new_course:
            self._record["rolled back"].append(f"{first}-{last}")
            steps = ", ".join(self._record["rolled back"])
            self._courier.add(partial(self._note, "rolled_back_steps", steps))

    def _record_path(self, trainer: BaseTrainer) -> Path | None:
        name = safe_name(self.name, r"[^\w-]", 100)
        return None if trainer.work_dir is None else trainer.work_dir / f"{name}.json"

    def _earlier_record(self, trainer: BaseTrainer) -> dict[str, Any]:
        """A new one for another run, and for a start from step 0, whose values may be others."""
        path, record = self._record_path(trainer), self._record
        try:
            record = record if path is None else _new_record() | json.loads(path.read_bytes())
            record["last steps"] = {k: int(it) for k, it in record["last steps"].items()}
            record["rolled back"] = list(map(str, record["rolled back"]))
        except FileNotFoundError:
            return _new_record()
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ConfigError(
                f"{self.name} cannot read {path} ({error}). Remove it to start a new tracked run."
            ) from error
        if trainer.resume_step and record["of run"] == trainer.run_id:
            return record
        if path is not None:
            path.rename(place_aside(path.parent, path.name, None))
        return _new_record()

    def _save_record(self, trainer: BaseTrainer) -> None:
        if path := self._record_path(trainer):
            with replacing(path) as draft:
                draft.write_text(json.dumps(self._record))


def _new_record() -> dict[str, Any]:
    return {"run id": None, "of run": "unnamed", "last steps": {}, "rolled back": []}


def safe_name(name: str, rejected: str, longest: int) -> str:
    """`name` without what the pattern `rejected` matches; if changed, it ends in a checksum."""
    cleaned = re.sub(rejected, "_", name)
    if name and cleaned == name and len(name) <= longest:
        return name
    checksum = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{cleaned[: longest - 9]}-{checksum}"


def mapping(what: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a dict of names and values, not {value!r}.")
    return {str(name): it for name, it in (value or {}).items()}


@contextmanager
def random_state_kept() -> Iterator[None]:
    """The clients draw names and waits from the global generator, which is the training's."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
