"""Named parts to the files of a checkpoint, and back.

There are three sets of files: `model` (the weights), `state` (what all ranks share) and one
`rank-N` for each rank.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hookcore._checkpoint.codec import Encoder, decode, read_plain, write_plain
from hookcore._checkpoint.manifest import WEIGHT_STEMS, Manifest, is_safe, read_manifest
from hookcore._contracts.contents import EVALUATION_WEIGHTS, WEIGHTS, Contents, Members
from hookcore._contracts.errors import CheckpointError, HookcoreError, NonFiniteError
from hookcore._contracts.protocols import Engine, PendingWrite, Tensors, Writer

_RESERVED = re.compile(
    r"manifest\.json|(state|rank-\d{5}|hookcore-model)(\.(json|npz|safetensors|pdparams))?"
)


def rank_stem(rank: int) -> str:
    return f"rank-{rank:05d}"


def _hooks_files(folder: Path) -> list[tuple[str, bool]]:
    return [(it.relative_to(folder).as_posix(), it.is_symlink()) for it in folder.rglob("*")]


def _free_stem(files: list[tuple[str, bool]]) -> str:
    """A name for the weights that none of the files from `before_checkpoint` has."""
    for name, is_link in files:
        if is_link or not is_safe(name) or _RESERVED.fullmatch(name):
            raise CheckpointError(
                f"A hook has written {name!r} in before_checkpoint, which cannot be part of a "
                "checkpoint: it is a link, has : or \\ in it, or has a name that hookcore uses."
            )
    return WEIGHT_STEMS[any(name.partition(".")[0] == WEIGHT_STEMS[0] for name, _ in files)]


def check_storable(states: dict[str, Any], engine: Engine) -> None:
    for label, state in states.items():
        Encoder(engine.tensors, copies_arrays=False).encode(state, label)


class Snapshot:
    """A run's state at one boundary, which training can no longer change."""

    def __init__(
        self, contents: Contents, step: int, engine: Engine, folder: Path, *, has_files: bool
    ) -> None:
        self.weights_stem = WEIGHT_STEMS[0]
        if has_files:  # one rank looks, before any other can have begun to write
            theirs = _hooks_files(folder) if engine.ranks.rank == 0 else []
            self.weights_stem = _free_stem(engine.ranks.broadcast(theirs))
        self._folder, self._step = folder, step
        self._plain: list[tuple[str, Any, dict[str, Any]]] = []
        self._tensors: list[PendingWrite] = []
        shared = dict(contents.shared)
        weights = shared.pop(WEIGHTS)
        self._add(engine, "state", shared, shared=True)
        self._add(engine, rank_stem(engine.ranks.rank), contents.own, shared=False)
        self._parameters: Collection[str] = engine.weights.parameter_names()
        self._model = engine.writer.snapshot(folder, self.weights_stem, weights, shared=True)

    def _add(self, engine: Engine, stem: str, part: dict[str, Any], *, shared: bool) -> None:
        encoder = Encoder(engine.tensors)
        tree: dict[str, Any] = {
            section: {it: encoder.encode(state[it], state.label.format(it)) for it in state}
            if isinstance(state, Members)
            else encoder.encode(state, section)
            for section, state in part.items()
        }
        tree["has tensors"] = bool(encoder.tensors)
        if encoder.tensors:
            tensors = engine.writer.snapshot(self._folder, stem, encoder.tensors, shared=shared)
            self._tensors.append(tensors)
        if engine.ranks.rank == 0 or not shared:
            self._plain.append((stem, tree, encoder.arrays))

    def write(self) -> None:
        for pending in (self._model, *self._tensors):
            pending.write()
        # The loss of the step that spoils the weights is still finite.
        spoilt = self._model.nonfinite(self._parameters)
        if spoilt is not None:
            raise NonFiniteError(
                f"The weights ({spoilt}) are not finite at step {self._step}, so they were not "
                "saved. BackwardHook(skip_nonfinite=True) skips updates with such gradients, "
                f"and trainer.replay(train_data, {self._step}) goes to just before that step.",
                self._step,
            )
        for stem, tree, arrays in self._plain:
            write_plain(self._folder, stem, tree, arrays)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Checksums show that files are as they were listed, not that they make sense."""
    try:
        yield
    except (HookcoreError, MemoryError, ImportError):
        raise
    except Exception as error:  # each framework's reader has errors of its own
        raise CheckpointError(f"{folder} cannot be read: {error!r}") from error


def read_part(
    folder: Path, stem: str, writer: Writer, tensors: Tensors | None, only: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Read one part of a verified checkpoint. Without `tensors`, all stays on the host."""
    tree, arrays = read_plain(folder, stem)
    read = writer.read if tensors is None else partial(writer.read_own, is_model=False)
    stored = read(folder, stem) if tree.pop("has tensors") else {}

    def on_host(key: str, placement: Any) -> Any:
        return stored[key]

    def in_place(key: str, placement: Any) -> Any:
        return tensors.place(stored[key], placement) if tensors else stored[key]

    # Optimizers place their own state; doing it here too would hold it on the device twice.
    return {
        section: decode(
            node, arrays, on_host if section in ("optimizers", EVALUATION_WEIGHTS) else in_place
        )
        for section, node in tree.items()
        if not only or section in only
    }


def peek(folder: Path, stem: str, names: Collection[str]) -> dict[str, Any]:
    """Some sections of a verified checkpoint's part, with None for each array and tensor."""
    with reading(folder):
        tree = json.loads((folder / f"{stem}.json").read_bytes())
        return {name: decode(tree[name], None, lambda *_: None) for name in names if name in tree}


def check_backend(folder: Path, engine: Engine) -> Manifest:
    manifest = read_manifest(folder)
    if manifest["backend"] != engine.name:
        raise CheckpointError(
            f"{folder} was written by the {manifest['backend']} backend, and this is the "
            f"{engine.name} backend. To carry weights over, use `hookcore export` and "
            "trainer.load_weights."
        )
    return manifest


def own_share(manifest: Manifest, engine: Engine) -> tuple[str, int]:
    """The stem of the part that this rank goes on from, and how many data ranks there were.

    That is one which had its data rank. A new data rank gets a copy of rank 0's.
    """
    saved = manifest.get("data_ranks") or list(range(manifest["world_size"]))
    alike = [rank for rank, it in enumerate(saved) if it == engine.data_ranks.rank] or [0]
    return rank_stem(engine.ranks.rank if engine.ranks.rank in alike else alike[0]), max(saved) + 1


def read_contents(folder: Path, engine: Engine) -> tuple[Contents, int]:
    """A verified checkpoint's parts, and its number of data ranks."""
    manifest = check_backend(folder, engine)
    stem, world_size = own_share(manifest, engine)
    with reading(folder):
        weights = engine.writer.read_own(folder, manifest.get("weights", "model"), is_model=True)
        shared = read_part(folder, "state", engine.writer, engine.tensors)
        own = read_part(folder, stem, engine.writer, engine.tensors)
    return Contents({**shared, WEIGHTS: weights}, own), world_size
