"""Checksums of all that a dataset holds. No sample is read, since that has effects."""

import math
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from hookcore._contracts.protocols import Tensors
from hookcore._contracts.secrets import without_secrets
from hookcore._data.batches import fields_of, is_sparse, stored_in
from hookcore._data.holdings import (
    MOST_FIELDS,
    Holdings,
    has_rows,
    is_column,
    is_dataset,
    items_of,
    shape_of,
)
from hookcore._data.objects import attributes_of

_MOST_BYTES_FROM_DISK = 1 << 28
_ROWS_FROM_DISK = 256
_BLOCK_BYTES = 1 << 24
_DEEPEST_FIELD = 8

Field = tuple[Any, ...]


def checksums_of(parts: Iterable[Any], tensors: Tensors) -> dict[str, str]:
    """One for each array, list, table or long text that a dataset's `parts` hold, by its name."""
    found: dict[str, str] = {}
    uses: Counter[str] = Counter()
    holdings = Holdings()
    for path, column in list(holdings.columns(parts)):
        uses[name := without_secrets(path)] += 1
        if (checksum := _Checksum(tensors, holdings).of(column)) is not None:
            found[f"{name} {uses[name]}" if uses[name] > 1 else name] = checksum
    return found


def checksum_of(column: Any, tensors: Tensors) -> str | None:
    """None if it holds nothing that can be read. Where a list of batches is cut does not count,
    and neither does the folder that its paths share."""
    return _Checksum(tensors, Holdings()).of(column)


def checksum_of_members(indices: Any, tensors: Tensors) -> str | None:
    """Of which samples a sampler's indices, or its batches of them, name. Their order and padding
    may follow the batch size and the world size. None if they are neither numbers nor texts."""
    import numpy as np

    is_batches = not shape_of(indices) and has_rows(indices)
    rows = indices if is_batches else [indices]
    try:
        flat = [np.ravel(tensors.to_numpy(it) if tensors.is_tensor(it) else it) for it in rows]
        return checksum_of(np.unique(np.concatenate(flat)), tensors)
    except (TypeError, ValueError):
        return None


class _Checksum:
    """It takes records apart into fields, each of which has a running hash of its own."""

    def __init__(self, tensors: Tensors, holdings: Holdings) -> None:
        from xxhash import xxh3_64

        self._tensors, self._holdings, self._new_hash = tensors, holdings, xxh3_64
        self._hashes: defaultdict[Field, Any] = defaultdict(xxh3_64)
        self._deep: deque[tuple[list[Any], Field]] = deque()
        self._seen: dict[int, Any] = {}

    def of(self, column: Any) -> str | None:
        if isinstance(column, dict):  # the order in which it was filled does not count
            keys = sorted(column, key=str)
            self.add(keys, ("keys",))
            self.add([column[it] for it in keys], ("values",))
        elif isinstance(column, str):
            self._add_text(column, ())
        elif isinstance(column, bytes | bytearray):
            self._hashes[()].update(column)
        else:
            self.add([column], ())
        while self._deep:
            self.add(*self._deep.popleft())
        each = sorted(it.digest() for it in self._hashes.values())
        return self._new_hash(b"".join(each)).hexdigest() if each else None

    def add(self, values: Sequence[Any], field: Field) -> None:
        if not values:
            return
        first, kinds = values[0], dict.fromkeys(map(type, values))
        if len(kinds) > 1:
            for kind in kinds:
                self.add([it for it in values if type(it) is kind], (*field, kind))
        elif isinstance(first, str | os.PathLike):
            self._add_texts(list(map(os.fspath, values)), field)
        elif isinstance(first, int | float | bytes):
            self._add_text(repr(list(values)), field)
        elif len(field) > _DEEPEST_FIELD:
            self._put_off(values, field)
        elif isinstance(first, set | frozenset):
            self._add_sequences([sorted(it, key=str) for it in _distinct(values)], field)
        elif hasattr(type(first), "is_nested") and any(it.is_nested for it in values):
            self.add([row for it in values for row in it.unbind()], field)
        elif shape_of(first) == ():
            self._add_text(repr([it.item() for it in values if hasattr(it, "item")]), field)
        elif shape_of(first) and not isinstance(first, list | tuple):
            for array in values:
                self._add_array(array, field)
        elif is_column(first):
            self._add_sequences(values, field)
        elif records := [it for it in map(self._fields, _distinct(values)) if it]:
            columns: defaultdict[Any, list[Any]] = defaultdict(list)
            for key, value in chain.from_iterable(it.items() for it in records):
                columns[key].append(value)
            for key, column in columns.items():
                self.add(column, (*field, key))

    def _put_off(self, values: Sequence[Any], field: Field) -> None:
        """What lies this deep may lead in a circle, or further than Python's stack."""
        new = {id(it): it for it in values if id(it) not in self._seen}
        self._seen |= new
        self._deep.append((list(new.values()), ("deep", field[-1])))

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        """Of a record, or the data of a dataset. Of a transform nothing is taken."""
        if isinstance(value, Mapping):
            return value
        if is_dataset(value):
            return dict(self._holdings.columns([value]))
        if (fields := fields_of(value)) is not None or callable(value) or hasattr(value, "__len__"):
            return fields
        return {k: it for k, it in attributes_of(value).items() if not k.startswith("_")}

    def _add_sequences(self, values: Sequence[Any], field: Field) -> None:
        lengths = set(map(len, values))
        is_record = len(lengths) == 1 and max(lengths) <= MOST_FIELDS
        is_of_scalars = len(values) == 1 and not has_rows(values[0])
        if is_record and not is_of_scalars and (field or isinstance(values[0], tuple)):
            for at, items in enumerate(zip(*map(items_of, values), strict=True)):
                self.add(items, (*field, at))
        else:
            joined = chain.from_iterable(map(items_of, _distinct(values)))
            self.add(list(joined), (*field, "items"))

    def _add_texts(self, texts: list[str], field: Field) -> None:
        common = os.path.commonprefix(list(filter(None, texts)))  # noqa: RUF071
        folder = common[: max(common.rfind("/"), common.rfind(os.sep)) + 1]
        self._add_text("\0".join(it.removeprefix(folder) for it in texts), field)

    def _add_text(self, text: str, field: Field) -> None:
        self._hashes[field].update(text.encode(errors="surrogatepass"))

    def _add_array(self, array: Any, field: Field) -> None:
        import numpy as np

        if hasattr(array, "with_format"):
            # Of Hugging Face's `datasets`, whose own fingerprint follows its files' paths.
            rows = _slices(len(array), array.data.nbytes, is_in_memory=not array.cache_files)
            self._add_tables(map(array.with_format("arrow").__getitem__, rows), field)
        elif hasattr(array, "column_names"):  # of Arrow, perhaps mapped from a disk
            rows = _slices(len(array), array.nbytes, is_in_memory=False)
            self._add_tables((array.slice(it.start, it.stop - it.start) for it in rows), field)
        elif hasattr(array, "get_columns"):  # of Polars
            for at, column in enumerate(array.get_columns()):
                self._add_array(column.to_numpy(), (*field, at))
        elif hasattr(array, "iloc"):
            columns = [it for _, it in array.items()] if array.ndim > 1 else [array]
            for at, column in enumerate(columns):
                self._add_array(column.to_numpy(), (*field, at))
        elif hasattr(array, "tocsr"):
            matrix = array.tocsr()
            self.add([(matrix.indptr, matrix.indices, matrix.data)], field)
        elif isinstance(array, np.ndarray) and array.dtype.kind in "OUST":
            self.add(array.ravel().tolist(), field)
        elif hasattr(array, "dtype") and 0 not in (shape_of(array) or (0,)):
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
        if is_sparse(array):  # as a dense one it may not fit
            yield from chain.from_iterable(map(self._blocks, stored_in(array)))
            return
        is_in_memory = is_tensor or type(array) is np.ndarray
        for some in _slices(rows, size, is_in_memory=is_in_memory):
            part = array if some == slice(0, rows) and is_in_memory else array[some]
            if self._tensors.is_tensor(part):
                yield self._tensors.to_numpy(part)
            else:  # NumPy lacks the bfloat16 of another framework's tensor
                yield np.asarray(part.float() if str(array.dtype) == "torch.bfloat16" else part)

    def _add_tables(self, tables: Iterable[Any], field: Field) -> None:
        texts: defaultdict[Field, list[Any]] = defaultdict(list)
        for table in tables:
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
