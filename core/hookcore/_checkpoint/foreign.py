"""The weights in a file of `torch.save` or `paddle.save`, as NumPy arrays.

Both are pickles. Whatever they name besides arrays and dicts becomes an inert object, so nothing
is imported and no code from the file runs.
"""

from __future__ import annotations

import codecs
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hookcore._checkpoint.store import step_of, store_at
from hookcore._contracts.errors import CheckpointError, abridge
from hookcore._io.pickles import ArrayUnpickler

_STORAGES = {
    "Double": "f8",
    "Float": "f4",
    "Half": "f2",
    "BFloat16": "u2",
    "Bool": "?",
    "Byte": "u1",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "ComplexFloat": "c8",
    "ComplexDouble": "c16",
}
_FILES_IN_A_FOLDER = ("pytorch_model.bin", "pytorch_model.pt")


def foreign_file(path: Path) -> Path | None:
    """The pickled weights that `path` stands for: a file, a folder of modelscope's or scepter's,
    or a name that was given to `paddle.Model.save` or to modelscope without its ending."""
    if path.is_dir():
        # A hook may have put such a file into a run's folder, or into one of its checkpoints.
        if store_at(path).steps() or step_of(path.name) is not None:
            return None
        found = next((path / it for it in _FILES_IN_A_FOLDER if (path / it).is_file()), None)
        return found and foreign_file(found)
    if not path.exists():
        named = (path.with_name(path.name + it) for it in (".pdparams", ".pth"))
        return next(filter(Path.is_file, named), None)
    with path.open("rb") as file:
        start = file.read(9)
    is_safetensors = start[8:] == b"{" and int.from_bytes(start[:8], "little") < path.stat().st_size
    return path if start.startswith((b"PK\3\4", b"\x80")) and not is_safetensors else None


def read_foreign(path: Path, backend: str, wanted: Collection[str]) -> dict[str, Any]:
    """`wanted` are the model's names, by which a wrapper's prefix is told from a layer's name."""
    with path.open("rb") as file:
        start = file.read(16)
    if b"\x8a\x0al\xfc" in start:  # the start of its magic number
        raise CheckpointError(f"{path} is in the format of PyTorch 1.5 or older. Save it again.")
    origin = "torch" if start.startswith(b"PK") else "paddle"
    if origin != backend:  # a square matrix would fit, transposed
        raise CheckpointError(
            f"{path} holds {origin} weights, which a {backend} model lays out differently. Load "
            f"them with the {origin} Trainer."
        )
    try:
        weights = _from_torch(path) if origin == "torch" else _from_paddle(path)
    except CheckpointError as error:
        raise CheckpointError(f"{path} {error}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path} cannot be read as {origin} weights: {error!r}") from error
    for prefix in ("module.", "_orig_mod.", "module."):
        if all(it.startswith(prefix) and it not in wanted for it in weights):
            weights = {name.removeprefix(prefix): it for name, it in weights.items()}
    return weights


def read_torch_tensors(path: Path, select: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """The tensors that `select` finds by name in what a file of `torch.save` holds."""
    try:
        return _from_torch(path, select)
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path} cannot be read: {error!r}") from error


class _Inert:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _Tensor(NamedTuple):
    """Where a tensor is in the archive. Only the model's are read, not the optimizer's."""

    storage: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(ArrayUnpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")

    def stand_in_for(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return codecs.encode
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *given: _Tensor(*given[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("builtins", "__builtin__") and name == "tuple":  # a Paddle tensor
            return lambda items=(): tuple(items)
        return type(name, (_Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        return dtype, key


def _from_torch(path: Path, select: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if (
            f"{root}/byteorder" in archive.namelist()
            and archive.read(f"{root}/byteorder") == b"big"
        ):
            raise CheckpointError("was written on a big-endian machine. Save it again on this one.")
        with archive.open(f"{root}/data.pkl") as file:
            stored = _Unpickler(file).load()
        weights = {}
        for name, it in (select(stored) if select else _weights_in(stored, _Tensor)).items():
            dtype, key = it.storage
            size, data = np.dtype(dtype).itemsize, archive.read(f"{root}/data/{key}")
            strides = [size * stride for stride in it.strides]
            # NumPy checks that these stay inside the data.
            view = np.ndarray(
                it.shape, dtype, data or b"\0", size * it.offset * bool(data), strides
            )
            weights[name] = _widened(view.copy())
        return weights


def _from_paddle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        stored = _Unpickler(file).load()
    if isinstance(stored, dict):
        # Old protocols cut large arrays into slices.
        for name, cut in stored.pop("UnpackBigParamInfor@@", {}).items():
            slices = [stored.pop(it) for it in cut["slices"]]
            stored[name] = np.concatenate(slices).reshape(cut["OriginShape"])
    return {name: _widened(it) for name, it in _weights_in(stored, np.ndarray).items()}


def _widened(array: Any) -> Any:
    """Both keep bfloat16 as 16 plain bits, which are the upper half of a float32."""
    if array.dtype != np.uint16:
        return array
    return np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)


def _weights_in(stored: Any, kind: type) -> dict[str, Any]:
    if not isinstance(stored, Mapping):
        raise CheckpointError(
            f"holds a pickled {type(stored).__name__}, which only its own code could read. Save "
            "the model's state_dict() instead."
        )
    inner = next(
        (it for it in ("state_dict", "model") if isinstance(stored.get(it), Mapping)), None
    )
    is_trainer_state = inner is None and not stored.keys().isdisjoint({"meta", "optimizer"})
    is_trainer_state &= not any(isinstance(it, kind) for it in stored.values())
    weights = {} if is_trainer_state else dict(_flat(stored[inner] if inner else stored, kind, ""))
    if not weights:
        raise CheckpointError(f"holds no weights, only {abridge(map(str, stored)) or 'nothing'}.")
    return weights


def _flat(stored: Mapping[Any, Any], kind: type, prefix: str) -> Iterator[tuple[str, Any]]:
    """scepter may keep a state dict for each of the model's parts."""
    for name, value in stored.items():
        if type(value) is tuple and len(value) == 2:  # Paddle's tensor, after its own name
            value = value[1]
        if isinstance(value, kind):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flat(value, kind, f"{prefix}{name}.")
