"""Two real processes over loopback, which run a scenario's functions within a time limit.

They are kept between scenarios, since starting a framework takes longer than any scenario.
"""

import atexit
import contextlib
import itertools
import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import IO, Any

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.conformance._kit import Kit, NotTested, load_kit
from hookcore.conformance._scenario import quiet_logs

_SECONDS = 240
# A rank takes its port only seconds later. So these lie below the ports that the system hands out
# meanwhile, and processes that run scenarios side by side start at different places among them.
_PORTS = range(12000, 32000)
_next_port = itertools.count(os.getpid() * 250)


def free_ports(count: int) -> list[int]:
    found: list[int] = []
    for at in itertools.islice(_next_port, len(_PORTS)):
        port = _PORTS[at % len(_PORTS)]
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            found.append(port)
        if len(found) == count:
            return found
    raise OSError(f"Cannot listen on {count} ports of 127.0.0.1, which the ranks need.")


class Ranks:
    def __init__(self, kit: Kit, world_size: int = 2) -> None:
        ports = free_ports(world_size + 1)
        environments = [kit.rank_environment(rank, world_size, ports) for rank in range(world_size)]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as they do
        self._answers: queue.Queue[tuple[int, bytes | None]] = queue.Queue()
        self._processes = [self._start(kit.name, *it) for it in enumerate(environments)]
        for rank, process in enumerate(self._processes):
            threading.Thread(target=self._listen, args=(rank, process.stdout), daemon=True).start()

    def _start(self, backend: str, rank: int, environment: dict[str, str]) -> Any:
        """Jobs go through its standard input and answers through its output, on any system."""
        return subprocess.Popen(
            [sys.executable, "-m", __name__, backend],
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
        )

    def _listen(self, rank: int, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._answers.put((rank, pickle.load(pipe)))
        self._answers.put((rank, None))

    def send(self, *job: Any) -> None:
        message = pickle.dumps(sys.path) + pickle.dumps(job)  # the path finds the job's function
        for process in self._processes:
            process.stdin.write(message)
            process.stdin.flush()

    def results(self) -> list[Any]:
        results = dict(self.next_result() for _ in self._processes)
        return [results[rank] for rank in sorted(results)]

    def next_result(self) -> tuple[int, Any]:
        """The next rank to finish its job, and what it has returned."""
        try:
            rank, answer = self._answers.get(timeout=_SECONDS)
        except queue.Empty:
            raise self._failure("A rank did not finish in time.") from None
        if answer is None:
            raise self._failure(f"Rank {rank} has died.")
        status, result = pickle.loads(answer)
        if status == "refused":
            raise UnsupportedError(result)
        if status == "not tested":
            raise NotTested(result)
        if status == "fail":
            raise AssertionError(f"On rank {rank}: {result}")
        return rank, result

    def await_exits(self, code: int | None) -> None:
        try:
            codes = [process.wait(_SECONDS) for process in self._processes]
        except subprocess.TimeoutExpired:
            raise self._failure("A rank did not exit in time.") from None
        if not all(found != 0 if code is None else found == code for found in codes):
            raise self._failure(f"The ranks exited with {codes}.")

    def _failure(self, what: str) -> AssertionError:
        self._output.seek(0)
        return AssertionError(f"{what}\n{self._output.read()[-3000:].decode(errors='replace')}")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):  # a job may be left in it
                process.stdin.close()
        self._output.close()


_running: dict[str, Ranks] = {}


@atexit.register
def _close_all() -> None:
    while _running:
        _running.popitem()[1].close()


def _ranks_of(kit: Kit) -> Ranks:
    if kit.name not in _running:
        _running[kit.name] = Ranks(kit)
    return _running[kit.name]


def on_ranks(kit: Kit, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each rank's `function(kit, rank, *arguments)`. It must be importable by its name."""
    ranks = _ranks_of(kit)
    try:
        ranks.send(function, arguments, False)
        return ranks.results()
    except BaseException:
        _running.pop(kit.name).close()  # the other rank may be stuck
        raise


def ends_ranks(kit: Kit, code: int | None, function: Callable[..., Any], *arguments: Any) -> None:
    """Like `on_ranks`, but both processes must exit with `code`; None stands for any failure."""
    ranks = _ranks_of(kit)
    try:
        ranks.send(function, arguments, True)
        ranks.await_exits(code)
    finally:
        _running.pop(kit.name).close()


def _serve(kit_name: str, jobs: IO[bytes], answers: IO[bytes]) -> None:
    kit = load_kit(kit_name)
    rank = kit.join_ranks()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", HookcoreWarning)
    while True:
        sys.path[:] = pickle.load(jobs)
        function, arguments, is_last = pickle.load(jobs)
        if is_last:
            function(kit, rank, *arguments)
            return
        try:
            answer = pickle.dumps(("pass", function(kit, rank, *arguments)))
        except UnsupportedError as refusal:
            answer = pickle.dumps(("refused", str(refusal)))
        except NotTested as reason:
            answer = pickle.dumps(("not tested", str(reason)))
        except Exception:
            answer = pickle.dumps(("fail", traceback.format_exc()))
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    with quiet_logs(), open(os.dup(0), "rb") as from_parent, open(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # what a job prints is no answer
        _serve(sys.argv[1], from_parent, to_parent)
