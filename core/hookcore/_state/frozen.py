"""The frozen parameters that checkpoints leave out, each with the checksum that stands for it."""

from collections.abc import Collection, Mapping
from typing import Any

from hookcore._contracts.errors import abridge
from hookcore._contracts.protocols import Engine
from hookcore._data.batches import fingerprint
from hookcore._state.digests import digests_of
from hookcore._state.registry import Misfit


class LeftOut:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.checksums: dict[str, Any] = {}
        self._digests: dict[str, int] = {}
        self._base: dict[str, int] | None = None
        """The digests of what this trainer's last checkpoint has left out. A script that starts
        again has only those values, and none that a later call has begun with."""
        self._originals: dict[str, tuple[Any, Any]] = {}
        """The checksum and a host copy of each that has since been thawed or overwritten, since
        no checkpoint has the values to which a rollback must put it back."""

    def begin(self, *, leaves_out: bool) -> None:
        weights = self._engine.weights
        flags = weights.trainable() if leaves_out else {}
        held = weights.tensors() if flags else {}  # it may lack a tied parameter's further names
        frozen = [name for name in held if not flags.get(name, True)]
        self._digests = self._digests_of(frozen)
        base = self._digests if self._base is None else self._base
        edited = {it for it in frozen if base.get(it) != self._digests[it]}
        # A shard's edit may show on one rank only.
        edited = edited.union(*self._engine.ranks.all_gather(edited)) if leaves_out else edited
        self.checksums = self._checksums([it for it in frozen if it not in edited])
        if leaves_out:
            weights.watch_updates()
        if self.checksums and hasattr(weights, "before_first_moves"):
            weights.before_first_moves(self._keep_thawed)

    def names(self) -> set[str]:
        return self.checksums.keys() - self._engine.weights.updated() if self.checksums else set()

    def refresh(self) -> None:
        """Before a save: from now on store what has been trainable, or has changed in any bit."""
        if not self.checksums:
            return
        now = self._digests_of(self.checksums.keys() & self._engine.weights.tensors().keys())
        changed = {it for it in self.checksums if now.get(it) != self._digests[it]}
        changed |= self._engine.weights.updated()
        self._forget(set().union(*self._engine.ranks.all_gather(changed)))
        self._note_base()

    def _note_base(self) -> None:
        self._base = {name: self._digests[name] for name in self.checksums}

    def before_changing(self, names: Collection[str]) -> None:
        new = [it for it in self.checksums if it in names and it not in self._originals]
        tensors = self._engine.weights.tensors() if new else {}
        for name in filter(tensors.__contains__, new):
            copy = self._engine.tensors.to_numpy(tensors[name])
            self._originals[name] = self._checksum(copy), copy

    def _keep_thawed(self) -> None:
        self.before_changing(self._engine.weights.updated())

    def originals(self) -> dict[str, Any]:
        return {name: copy for name, (_, copy) in self._originals.items()}

    def overwritten(self, names: Collection[str]) -> None:
        now = self._checksums([name for name in self.checksums if name in names])
        self._forget({name for name, it in now.items() if it != self.checksums[name]})
        for name in now.keys() & self.names():
            self._originals.pop(name, None)

    def check_state(self, saved: Mapping[str, Any]) -> None:
        """Raise unless the very weights that a checkpoint has left out are to be had."""
        present = self._engine.weights.tensors()
        now = self._digests_of([it for it in self.checksums if it in saved and it in present])
        found = {name: self.checksums[name] for name in now if now[name] == self._digests[name]}
        found |= {name: saved[name] for name in self._kept_for(saved)}
        found |= self._checksums([it for it in saved if it in present and it not in found])
        if others := [name for name, it in saved.items() if found.get(name) != it]:
            raise Misfit(
                f"leaves out the frozen weights of its base model, and this model has other "
                f"values or no tensor for {abridge(others)}. Load that base model first."
            )

    def _kept_for(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {name: copy for name, (it, copy) in self._originals.items() if it == saved.get(name)}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.checksums)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Before the checkpoint's weights are loaded."""
        self.before_changing(self.checksums.keys() - saved.keys())
        self._forget(self.checksums.keys() - saved.keys())
        if saved:
            self._note_base()
        if kept := self._kept_for(saved):
            self._engine.weights.load(kept)

    def _forget(self, names: Collection[str]) -> None:
        self.checksums = {name: it for name, it in self.checksums.items() if name not in names}

    def _checksums(self, names: list[str]) -> dict[str, Any]:
        tensors = self._engine.weights.tensors() if names else {}
        return {name: self._checksum(tensors[name]) for name in names}

    def _checksum(self, tensor: Any) -> Any:
        return fingerprint([*map(int, tensor.shape), tensor], self._engine.tensors)

    def _digests_of(self, names: Collection[str]) -> dict[str, int]:
        tensors = self._engine.weights.tensors() if names else {}
        return digests_of({name: tensors[name] for name in names}, self._engine.tensors)
