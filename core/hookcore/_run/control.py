"""The run's side of `hookcore inspect`, `stop`, `save` and `eval`."""

import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hookcore._checkpoint.live import COMMANDS, STATUS, answer_path
from hookcore._run.attempt import Attempt
from hookcore._state.run_state import RunState

STOP_REASON = "`hookcore stop` asked for it"
_PAUSE_SECONDS = 0.2
_LOOKS_FOR_EACH_STATUS = 5


class Control:
    """A thread of rank 0 looks for requests, so that the loop pays nothing for them."""

    def __init__(self, state: RunState, folder: Path | None) -> None:
        self._state, self._folder = state, folder if state.engine.ranks.rank == 0 else None
        self._attempt = Attempt(state, folder)
        self.starting = self._attempt.starting
        self._record, self._is_recording = threading.Lock(), False
        self._token = os.urandom(4).hex()
        self._arrived: deque[tuple[str, str]] = deque()
        self._waiting: dict[str, list[tuple[str, int]]] = {it: [] for it in COMMANDS}

    @contextmanager
    def listening(self, *, replays: bool) -> Iterator[None]:
        """Surrounds an attempt, and records how it ends."""
        requests, failure = self._state.requests, None
        with self._answering():
            self._attempt.begin()
            self._is_recording = True
            try:
                yield
            except BaseException as error:
                failure = error
                raise
            finally:
                is_from_outside = requests.is_paused or requests.stop_reason == STOP_REASON
                with self._record:
                    self._is_recording = False
                    self._attempt.end(failure, is_from_outside=is_from_outside, replays=replays)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        is_over, outcome = threading.Event(), "ended with an error"
        self._first = self._state.progress.step, time.monotonic()
        self._write_status(self._folder)
        thread = threading.Thread(
            target=self._listen, args=[self._folder, is_over], name="hookcore-control", daemon=True
        )
        thread.start()
        try:
            yield
            outcome = "ended"
        finally:
            is_over.set()
            thread.join(5)  # the disk may hang
            text = f"The run has {outcome} at step {self._state.progress.step}."
            for name, command in self._arrived:
                self._waiting[command].append((name, 0))
            for command in COMMANDS:
                self._answer(command, text, is_done=command == "stop" and outcome == "ended")
            with suppress(OSError):
                (self._folder / STATUS).unlink()

    def _listen(self, folder: Path, is_over: threading.Event) -> None:
        looks = 0
        while not is_over.wait(_PAUSE_SECONDS):
            looks += 1
            if looks % _LOOKS_FOR_EACH_STATUS == 0:
                self._write_status(folder)
                self._write_attempt()
            with suppress(OSError, ValueError):
                for entry in (it for it in os.listdir(folder) if it.startswith(".request-")):
                    (folder / entry).unlink()  # whoever removes it has taken it, or taken it back
                    _, token, name, command = entry.split("-")
                    if token == self._token and command in COMMANDS:
                        self._arrived.append((name, command))
                        self._state.requests.wake()

    def _write_attempt(self) -> None:
        with self._record:
            if self._is_recording:
                self._attempt.write()

    def _write_status(self, folder: Path) -> None:
        progress = self._state.progress
        step, total = progress.step, progress.total_iters()
        steps, seconds = step - self._first[0], time.monotonic() - self._first[1]
        with suppress(OSError):
            status = {
                "token": self._token,
                "host": socket.gethostname(),
                "process": os.getpid(),
                "folder": folder.stat().st_ino,
                "time": time.time(),
                "step": step,
                "total": total,
                "seconds left": (total - step) * seconds / steps if total and steps > 0 else None,
            }
            # In place, so that whoever copies or removes the folder meets no passing file.
            with open(os.open(folder / STATUS, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                file.write(json.dumps(status).ljust(511) + "\n")

    # On the training thread

    def make_requests(self) -> None:
        requests = self._state.requests
        while self._arrived:
            name, command = self._arrived.popleft()
            self._waiting[command].append((name, self._state.progress.step))
            requests.evaluation |= command == "eval"
            requests.checkpoint |= command == "save"
            if command == "stop":
                requests.stop(STOP_REASON)

    def repeat_requests(self) -> None:
        """Those that a rollback has dropped, and that are still waiting for their answer."""
        for command, waiting in self._waiting.items():
            self._arrived.extend((name, command) for name, _ in waiting)
            waiting.clear()

    def evaluated(self) -> None:
        if self._waiting["eval"]:
            state = self._state
            if state.progress.evaluated_step != state.progress.step:
                return self._answer("eval", "The run has no validation data.", is_done=False)
            names = [it for it in state.metrics.names() if state.metrics.series(it).mode == "val"]
            values = "".join(f"  {it} {state.metrics.latest(it):.6g}" for it in names)
            self._answer("eval", f"Evaluated step {state.progress.step}:{values}")

    def saved(self, step: int, where: object) -> None:
        self._write_attempt()  # or a kill could leave its step behind the checkpoint
        if any(asked <= step for _, asked in self._waiting["save"]):
            self._answer("save", f"Saved step {step} in {where}")

    def _answer(self, command: str, text: str, *, is_done: bool = True) -> None:
        waiting, self._waiting[command] = self._waiting[command], []
        for name, _ in waiting if self._folder else ():
            with suppress(OSError):
                answer = json.dumps({"is done": is_done, "text": text})
                answer_path(self._folder or Path(), name).write_text(answer)
