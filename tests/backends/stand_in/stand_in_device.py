"""A device that is not "cpu" but computes there. `device, reads = install()`, once per process.

Its tensors are plain `torch.Tensor`s whose storage points into a CPU storage. Each operator runs
the CPU's kernel on aliases. `reads` counts by kind each time that the host would wait for it.
"""

import collections
import functools
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
reads = collections.Counter()
_libraries = []
_generator = torch.Generator()
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # may take CPU indices
_WAITS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount")


def _count(kind):
    reads[kind] += 1


def _is_ours(it):
    return isinstance(it, torch.Tensor) and it.device.type == NAME


def _alias(tensor):
    storage = tensor.untyped_storage().host
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *layout)


def _point(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory  # keeps it alive
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _wrap(it):
    if not isinstance(it, torch.Tensor):
        return it
    return _point(torch._C._acc.create_empty_tensor((0,), it.dtype), it)


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    if op.is_view or name == "set_":  # these kernels touch no data
        return op.redispatch(_CPU, *args, **kwargs)
    checked = (args[0], args[2:]) if name in _INDEXING else (args, kwargs)
    for it in tree_leaves(checked):
        if isinstance(it, torch.Tensor) and it.is_cpu and (it.ndim or _is_target(op, args, it)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu in {op}"
            )
    is_masked = name == "index" and any(_is_ours(it) and it.dtype == torch.bool for it in args[1])
    if name in _WAITS or is_masked:
        _count("item" if name == "_local_scalar_dense" else name)
    pairs = {}

    def unwrap(it):
        if _is_ours(it):
            host = _alias(it)
            pairs[id(host)] = it, host
            return host
        return torch.device("cpu") if isinstance(it, torch.device) else it

    args, kwargs = tree_map(unwrap, (args, kwargs))
    if any(it.name == "generator" and it.kwarg_only for it in op._schema.arguments):
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        kwargs["generator"] = _generator
    # A number in a tensor's place arrives as a number, which only another overload takes.
    slots = zip(op._schema.arguments, args, strict=False)
    has_number = any(str(slot.type) == "Tensor" and not torch.is_tensor(it) for slot, it in slots)
    result = (op.overloadpacket if has_number else op)(*args, **kwargs)
    for tensor, host in pairs.values() if op._schema.is_mutable else ():
        if tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr():  # resized
            _point(tensor, host)
    return tree_map(lambda it: pairs[id(it)][0] if id(it) in pairs else _wrap(it), result)


def _is_target(op, args, tensor):
    return op._schema.is_mutable and bool(args) and tensor is args[0]


def _copy_from(source, target, non_blocking=False):
    if not _is_ours(target):
        _count("copy")
    host_target, host_source = (_alias(it) if _is_ours(it) else it for it in (target, source))
    host_target.copy_(host_source)
    return target


def _dropout(tensor, p, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * (mask / (1 - p) if p < 1 else mask), mask.bool()


def _autocast(op, *args, **kwargs):
    """Only products are narrowed; all else keeps its type."""
    half = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        args = [it.to(half) if _is_ours(it) and it.dtype == torch.float32 else it for it in args]
        return op(*args, **kwargs)


def _patch_storages():
    """The device has no allocator, so `deepcopy` of a tensor would crash the process."""
    clone = torch.UntypedStorage.clone

    def cloned(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return _wrap(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()

    torch.UntypedStorage.clone = cloned


def _module():
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        manual_seed=_generator.manual_seed,
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )


@functools.cache
def install():
    """The device, and a `Counter` of host reads. There is no way back in this process."""
    _setup_privateuseone_for_python_backend(NAME, _module())
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    own = {"_copy_from": _copy_from, "native_dropout": _dropout}
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base, _, overload = name.partition(".")
        if space != "aten" or name in own or has(full, "CompositeImplicitAutograd"):
            continue
        if has(full, "CPU") or name in ("convolution", "convolution_backward", "native_batch_norm"):
            op = getattr(getattr(aten, base), overload or "default")
            own[name] = functools.partial(_run, op)
    for name, kernel in own.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or `model.to` would replace parameters
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    others = torch.library.Library("_", "IMPL")
    _libraries.append(others)
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm"):
        kernel = functools.partial(_autocast, getattr(aten, name).default)
        library.impl(name, kernel, "AutocastPrivateUse1")
    _patch_storages()
    torch.accelerator.synchronize = lambda device=None: _count("synchronize")
    return torch.device(NAME, 0), reads
