"""What the hooks add to a checkpoint that Lightning writes during `fit`."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

from hookcore.backends.torch._hosts.host import TorchHost
from hookcore.backends.torch._hosts.state import on_host, stored_state
from hookcore.backends.torch.lightning import _private as private
from hookcore.hooks import LoggerHook
from hookcore.tools import signature

_OWN_WEIGHTS = "own weights"


class Checkpoints:
    """One that is kept for its score, or that holds weights alone, is a result: it has the weights
    that were evaluated. Those to train on are then with the hooks' state."""

    def __init__(self, host: TorchHost) -> None:
        self._host, self._own_weights = host, dict[str, Any]()
        self._has_state = False

    def write(self, save: Any, *arguments: Any, **options: Any) -> None:
        host, trainer = self._host, self._host.trainer
        given = signature(save).bind(*arguments, **options).arguments
        path, has_only_weights = os.fspath(given["filepath"]), bool(given.get("weights_only"))
        savers = (it for it in host.native.checkpoint_callbacks if getattr(it, "monitor", None))
        is_result = has_only_weights or any(
            path in getattr(it, "best_k_models", ()) for it in savers
        )
        if is_result and not has_only_weights and (averages := host.trainers.averages()):
            own = host.engine.weights.tensors()
            self._own_weights = on_host({it: own[it] for it in averages}, keeps=trainer.is_main)
        self._has_state = False
        try:
            with host.trainers.as_evaluated() if is_result else nullcontext():
                save(*arguments, **options)
        finally:
            self._own_weights = {}
        if self._has_state:
            takers = (it for it in trainer.hooks if "after_checkpoint" in it.get_triggered_stages())
            if host.bridge.is_serving or not all(isinstance(it, LoggerHook) for it in takers):
                private.wait_for_checkpoint(host.native)
            host.bridge.after_checkpoint(path)

    def state(self, *, of_all_ranks: bool) -> dict[str, Any]:
        self._has_state = True
        state = stored_state(self._host, of_all_ranks=of_all_ranks)
        return {**state, _OWN_WEIGHTS: self._own_weights}

    def take_own_weights(self, saved: Any) -> None:
        """Before training goes on from `saved`."""
        if saved is not None and saved.get(_OWN_WEIGHTS):
            self._host.trainer.set_weights(saved[_OWN_WEIGHTS])
