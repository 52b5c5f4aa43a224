"""The frozen parameters that checkpoints leave out, each with the checksum that stands for it."""

from collections.abc import Collection, Mapping
from typing import Any

from hookcore._contracts.errors import abridge
from hookcore._contracts.protocols import Engine
from hookcore._data.batches import fingerprint
from hookcore._state.registry import Misfit


class LeftOut:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.checksums: dict[str, Any] = {}
        self._samples: dict[str, list[float]] = {}

    def begin(self, *, leaves_out: bool) -> None:
        """Read the frozen weights, for the one time in this call of `fit`."""
        weights = self._engine.weights
        flags = weights.trainable() if leaves_out else {}
        held = weights.tensors() if flags else {}  # it may lack a tied parameter's further names
        self.checksums = self._checksums([name for name in held if not flags.get(name, True)])
        self._samples = self._sample(self.checksums)
        if leaves_out:
            weights.watch_updates()

    def names(self) -> set[str]:
        return self.checksums.keys() - self._engine.weights.updated() if self.checksums else set()

    def refresh(self) -> None:
        """Before a save: from now on store what has been trainable, or has visibly changed."""
        if not self.checksums:
            return
        samples = self._sample(self.checksums.keys() & self._engine.weights.tensors().keys())
        changed = {it for it in self.checksums if repr(samples.get(it)) != repr(self._samples[it])}
        changed |= self._engine.weights.updated()
        self._forget(set().union(*self._engine.ranks.all_gather(changed)))

    def overwritten(self, names: Collection[str]) -> None:
        now = self._checksums([name for name in self.checksums if name in names])
        self._forget({name for name, it in now.items() if it != self.checksums[name]})

    def check_state(self, saved: Mapping[str, Any]) -> None:
        """Raise unless the model has the very weights that a checkpoint has left out."""
        present = self._engine.weights.tensors()
        found = self._checksums([it for it in saved if it in present and it not in self.checksums])
        found |= self.checksums
        if others := [name for name, it in saved.items() if found.get(name) != it]:
            raise Misfit(
                f"leaves out the frozen weights of its base model, and this model has other "
                f"values or no tensor for {abridge(others)}. Load that base model first."
            )

    def state_dict(self) -> dict[str, Any]:
        return dict(self.checksums)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._forget(self.checksums.keys() - saved.keys())

    def _forget(self, names: Collection[str]) -> None:
        self.checksums = {name: it for name, it in self.checksums.items() if name not in names}

    def _checksums(self, names: list[str]) -> dict[str, Any]:
        tensors = self._engine.weights.tensors() if names else {}
        return {
            name: fingerprint([*map(int, tensors[name].shape), tensors[name]], self._engine.tensors)
            for name in names
        }

    def _sample(self, names: Collection[str]) -> dict[str, list[float]]:
        tensors = self._engine.weights.tensors() if names else {}
        return dict(
            zip(names, self._engine.tensors.sample([tensors[it] for it in names]), strict=True)
        )
