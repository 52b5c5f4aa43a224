"""Checksums of all that a dataset holds. No sample is read, since that has effects."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from hookcore._contracts.protocols import Tensors
from hookcore._data.batches import fields_of

_MOST_BYTES_FROM_DISK = 1 << 28
_ROWS_FROM_DISK = 256
_BLOCK_BYTES = 1 << 24
_MOST_FIELDS = 16
_DEEPEST = 8

Field = tuple[Any, ...]


def checksums_of(parts: Iterable[Any], tensors: Tensors) -> dict[str, str]:
    """One for each array, list or table in the attributes of a dataset's `parts`, by its name."""
    found: dict[str, str] = {}
    uses: Counter[str] = Counter()
    for part in parts:
        for name, column in _columns(part):
            uses[name] += 1
            if (checksum := checksum_of(column, tensors)) is not None:
                found[f"{name} {uses[name]}" if uses[name] > 1 else name] = checksum
    return found


def _columns(part: Any) -> Iterator[tuple[str, Any]]:
    kind = type(part).__name__
    if _is_column(part):
        yield kind, part
        return
    for name, value in getattr(part, "__dict__", {}).items():
        if "cache" in name.lower():
            continue
        if isinstance(value, Mapping):  # a table, records by their keys, or only options
            held = {k: it for k, it in value.items() if _is_column(it) or isinstance(it, Mapping)}
            if len(held) > _MOST_FIELDS:
                yield f"{kind}.{name}", list(held.values())
            else:
                yield from (
                    (f"{kind}.{name}[{k!r}]", it) for k, it in held.items() if _is_column(it)
                )
        elif _is_column(value):
            yield f"{kind}.{name}", value


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or bool(_shape(value))


def _shape(value: Any) -> tuple[int, ...] | None:
    try:
        return tuple(map(int, value.shape)) if hasattr(type(value), "shape") else None
    except (TypeError, ValueError, RuntimeError):  # it is lazy, or its file is closed
        return None


def checksum_of(column: Any, tensors: Tensors) -> str | None:
    """None if it holds nothing that can be read. Where a list of batches is cut does not count,
    and neither does the folder that its paths share."""
    checksum = _Checksum(tensors)
    checksum.add([column], ())
    return checksum.result()


class _Checksum:
    """It takes records apart into fields, each of which has a running hash of its own."""

    def __init__(self, tensors: Tensors) -> None:
        from xxhash import xxh3_64

        self._tensors, self._new_hash = tensors, xxh3_64
        self._hashes: defaultdict[Field, Any] = defaultdict(xxh3_64)

    def result(self) -> str | None:
        each = sorted(it.digest() for it in self._hashes.values())
        return self._new_hash(b"".join(each)).hexdigest() if each else None

    def add(self, values: Sequence[Any], field: Field) -> None:
        if not values or len(field) > _DEEPEST:
            return
        first, kinds = values[0], set(map(type, values))
        if len(kinds) > 1:
            for kind in kinds:
                self.add([it for it in values if type(it) is kind], (*field, kind))
        elif isinstance(first, str | os.PathLike):
            self._add_texts(list(map(os.fspath, values)), field)
        elif isinstance(first, int | float | bytes):
            self._add_text(repr(list(values)), field)
        elif isinstance(first, list | tuple | range):
            self._add_sequences(values, field)
        elif _shape(first) == ():
            self._add_text(repr([it.item() for it in values if hasattr(it, "item")]), field)
        elif _shape(first):
            for array in values:
                self._add_array(array, field)
        elif records := [it for it in map(_fields, _distinct(values)) if it]:
            for key in dict.fromkeys(chain.from_iterable(records)):
                self.add([it[key] for it in records if key in it], (*field, key))

    def _add_sequences(self, values: Sequence[Any], field: Field) -> None:
        lengths = set(map(len, values))
        is_record = len(lengths) == 1 and max(lengths) <= _MOST_FIELDS
        is_of_scalars = len(values) == 1 and not any(map(_is_column, values[0][:1]))
        if is_record and not is_of_scalars and (field or isinstance(values[0], tuple)):
            for at, items in enumerate(zip(*values, strict=True)):
                self.add(items, (*field, at))
        else:
            self.add(list(chain.from_iterable(_distinct(values))), (*field, "items"))

    def _add_texts(self, texts: list[str], field: Field) -> None:
        common = os.path.commonprefix(list(filter(None, texts)))  # noqa: RUF071
        folder = common[: max(common.rfind("/"), common.rfind(os.sep)) + 1]
        self._add_text("\0".join(it.removeprefix(folder) for it in texts), field)

    def _add_text(self, text: str, field: Field) -> None:
        self._hashes[field].update(text.encode(errors="surrogatepass"))

    def _add_array(self, array: Any, field: Field) -> None:
        import numpy as np

        if hasattr(array, "with_format"):
            self._add_table(array, field)
        elif hasattr(array, "iloc"):
            columns = [it for _, it in array.items()] if array.ndim > 1 else [array]
            for at, column in enumerate(columns):
                self._add_array(column.to_numpy(), (*field, at))
        elif hasattr(array, "tocsr"):
            matrix = array.tocsr()
            self.add([(matrix.indptr, matrix.indices, matrix.data)], field)
        elif isinstance(array, np.ndarray) and array.dtype.kind in "OUST":
            self.add(array.ravel().tolist(), field)
        elif hasattr(array, "dtype") and 0 not in (_shape(array) or (0,)):
            for block in self._blocks(array):
                if block.dtype.hasobject:
                    self.add(block.ravel().tolist(), field)
                else:
                    self._hashes[field].update(np.ascontiguousarray(block).ravel().view(np.uint8))

    def _blocks(self, array: Any) -> Iterator[Any]:
        import numpy as np

        is_tensor = self._tensors.is_tensor(array) or hasattr(array, "detach")
        rows, size = (
            int(array.shape[0]),
            math.prod(array.shape) * getattr(array.dtype, "itemsize", 4),
        )
        if "sparse" in str(getattr(array, "layout", "")):  # as a dense one it may not fit
            stored = array.to_sparse_coo().coalesce()
            yield from chain(self._blocks(stored.indices()), self._blocks(stored.values()))
            return
        is_in_memory = is_tensor or type(array) is np.ndarray
        for some in _slices(rows, size, is_in_memory=is_in_memory):
            part = array if some == slice(0, rows) and is_in_memory else array[some]
            is_native = self._tensors.is_tensor(part)
            yield self._tensors.to_numpy(part) if is_native else np.asarray(part)

    def _add_table(self, dataset: Any, field: Field) -> None:
        """Of Hugging Face's `datasets`, whose own fingerprint follows its files' paths."""
        tables, is_in_memory = dataset.with_format("arrow"), not dataset.cache_files
        texts: defaultdict[Field, list[Any]] = defaultdict(list)
        for some in _slices(len(dataset), dataset.data.nbytes, is_in_memory=is_in_memory):
            table = tables[some]
            waiting = [((*field, it), table[it].combine_chunks()) for it in table.column_names]
            for path, column in waiting:
                column = getattr(column, "storage", column)
                if hasattr(column, "value_parent_indices"):  # of lists
                    waiting.append(((*path, "items"), column.flatten()))
                elif column.type.num_fields:
                    waiting += [((*path, at), it) for at, it in enumerate(column.flatten())]
                elif "string" in str(column.type):
                    texts[path] += column.drop_null().to_pylist()
                else:
                    self._add_array(column.to_numpy(zero_copy_only=False), path)
        for path, own in texts.items():  # at once, to find the folder that all share
            self.add(own, path)


def _slices(rows: int, size: int, *, is_in_memory: bool) -> Iterator[slice]:
    """All rows, in blocks; or of a large array on a disk, rows from all over it."""
    if is_in_memory or size <= _MOST_BYTES_FROM_DISK:
        step = max(1, rows * _BLOCK_BYTES // max(size, 1))
        return (slice(at, min(at + step, rows)) for at in range(0, rows, step))
    return (slice(at, at + 1) for at in range(0, rows, rows // _ROWS_FROM_DISK + 1))


def _distinct(values: Sequence[Any]) -> Sequence[Any]:
    """An object that every record refers to, such as a vocabulary, counts once."""
    return values[:1] if values[0] is values[-1] and len(set(map(id, values))) == 1 else values


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Of a record. Of any other object, such as a transform or a dataset, nothing is taken."""
    if isinstance(value, Mapping):
        return value
    if (fields := fields_of(value)) is not None or callable(value) or hasattr(value, "__len__"):
        return fields
    return {k: it for k, it in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
