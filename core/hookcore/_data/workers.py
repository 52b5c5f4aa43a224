"""Keeping a loader's worker processes alive through a signal, and no longer than their parent."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from typing import Any

_SECONDS_BETWEEN_LOOKS = 0.5


def outlive_signals() -> None:
    """Schedulers and terminals signal every process of a job, and the parent must save first."""
    import multiprocessing

    for name in ("SIGINT", "SIGUSR1", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    # It was noted before this process began, so it is right even if the run has been killed since.
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    is_forked, takes_signals = _is_forked(), hasattr(signal, "sigtimedwait")

    def obey_only_the_parent() -> None:
        # `is_alive` waits on a pipe, which the run's later forks hold open too.
        while os.getppid() == parent.pid if is_forked else parent.is_alive():
            if not takes_signals:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                continue
            received = signal.sigtimedwait([signal.SIGTERM], _SECONDS_BETWEEN_LOOKS)
            if received is not None and received.si_pid == parent.pid:
                break
        os._exit(0)

    if takes_signals:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_only_the_parent, daemon=True).start()


def _is_forked() -> bool:
    """Whether this worker is the run's own fork, and not spawned or a fork server's."""
    import multiprocessing

    kind = type(multiprocessing.current_process())
    if kind is multiprocessing.Process:
        return multiprocessing.get_start_method() == "fork"
    return kind is getattr(multiprocessing.context, "ForkProcess", None)


class _Shielding:
    def __init__(self, init: Any) -> None:
        self.init = init

    def __call__(self, worker: int) -> None:
        outlive_signals()
        if self.init is not None:
            self.init(worker)


def shield(parts: Iterable[Any]) -> None:
    """For loaders that start their workers themselves. `unshield` undoes it."""
    for part in parts:
        has_workers = getattr(part, "num_workers", 0) and "worker_init_fn" in vars(part)
        if has_workers and not isinstance(part.worker_init_fn, _Shielding):
            part.worker_init_fn = _Shielding(part.worker_init_fn)


def unshield(parts: Iterable[Any]) -> None:
    for part in parts:
        if isinstance(init := getattr(part, "__dict__", {}).get("worker_init_fn"), _Shielding):
            part.worker_init_fn = init.init
