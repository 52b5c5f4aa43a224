"""Keeping a loader's worker processes alive through a signal, and no longer than their parent."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any


def outlive_signals() -> None:
    """Schedulers and terminals signal every process of a job, and the parent must save first."""
    for name in ("SIGINT", "SIGUSR1", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_only_the_parent, daemon=True).start()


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
