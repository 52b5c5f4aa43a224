"""What test_processes.py runs on two ranks."""

from unittest import mock

import jax
import numpy as np

from hookcore.backends.jax import _ranks


def numbered_otherwise_than_on_the_cpu(kit, rank):
    with mock.patch.object(jax, "process_index", lambda on=None: rank if on else 1 - rank):
        ranks = _ranks.JaxRanks()
    return ranks.all_gather(ranks.rank), ranks.broadcast(ranks.rank)


def without_a_cpu_backend(kit, rank):
    def only_the_default(function):
        def call(platform=None):
            if platform == "cpu":
                raise RuntimeError("Unknown backend cpu")
            return function()

        return call

    names = ("devices", "process_count", "process_index")
    with mock.patch.multiple(jax, **{it: only_the_default(getattr(jax, it)) for it in names}):
        return _ranks.JaxRanks().all_gather(rank)


def broadcast_in_pieces(kit, rank):
    """Whether it arrives, and the most bytes that one message brings."""
    ranks, sizes = _ranks.JaxRanks(), []
    combined = ranks._combined
    ranks._combined = lambda *a: (it := combined(*a), sizes.append(it.nbytes))[0]
    with mock.patch.object(_ranks, "_PIECE_BYTES", 4096):
        found = ranks.broadcast(None if rank else np.arange(5000))
    return found.tolist() == list(range(5000)), max(sizes)
