"""The branches for an accelerator: on the meta device, and on a GPU where there is one."""

import atexit
import os
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from hookcore import UnsupportedError
from hookcore._contracts.digests import DIGEST_PIECE
from hookcore.backends.torch import Trainer, _devices, _ranks
from hookcore.backends.torch._devices import choose_device, other_devices
from hookcore.backends.torch._random import TorchRandom
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.backends.torch._writer import _ShardedWrite
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, dot_trainer, ones, w_of
from hookcore.engine import EngineOptions
from hookcore.hooks import BackwardHook, ModelEmaHook

GPU = torch.device("cuda", 0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


class Seen(Exception):
    pass


def test_an_update_on_another_device_never_reads_it():
    """Reading a meta tensor raises, so this also shows that the host does not wait."""

    def stop(trainer):
        if trainer.step == 2:
            raise Seen(trainer.outputs["loss"].device.type, ema.weights()["weight"].device.type)

    model, ema = nn.Linear(2, 1, device="meta"), ModelEmaHook()
    hooks = (
        BackwardHook(accumulate=2, clip_norm=1.0, clip_value=1.0),
        ema,
        On(after_train_iter=stop),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = Trainer(model, optimizer, lambda it, x: it(x["x"]).mean(), hooks=hooks, device="meta")
    with pytest.raises(Seen) as seen:
        trainer.fit([{"x": np.ones((3, 2))}] * 4, max_epochs=1)
    assert seen.value.args == ("meta", "meta")


def test_integers_are_not_narrowed_to_the_type_of_a_loss():
    for half, count in ((torch.bfloat16, 1001), (torch.float16, 70_000)):
        row = [torch.tensor(count), torch.tensor(0.5, dtype=half)]
        assert TorchTensors(torch.device("cpu")).read_in_bulk([row]) == [[count, 0.5]]


def test_a_batch_is_copied_on_a_second_stream_and_kept_for_the_first():
    cuda = mock.MagicMock()
    with (
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(torch.Tensor, "to", lambda it, *a, **k: cuda.copy(*a, **k) and it),
        mock.patch.object(torch.Tensor, "record_stream", lambda _, stream: cuda.keep(stream)),
    ):
        TorchTensors(GPU).to_device([np.ones(2)])
    calls = [name for name, _, _ in cuda.mock_calls]
    assert (
        calls.index("stream().__enter__") < calls.index("copy") < calls.index("stream().__exit__")
    )
    cuda.stream.assert_called_once_with(cuda.Stream.return_value)
    cuda.copy.assert_called_once_with(GPU)  # not `non_blocking`: a loader may reuse its memory
    cuda.keep.assert_called_once_with(cuda.current_stream.return_value)


@pytest.mark.parametrize("shape", [(1025, 3), (), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_snapshot_locks_its_own_size_until_it_is_dropped(tmp_path, shape, dtype):
    tensor, locked = torch.ones(shape, dtype=dtype), {}
    runtime = mock.Mock(
        cudaHostRegister=lambda address, size, flags: locked.update({address: size}),
        cudaHostUnregister=locked.pop,
    )
    writer = dot_trainer(load_kit("torch"))._engine.writer
    with (
        mock.patch.object(torch, "cuda", mock.Mock(cudart=lambda: runtime)),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        for _ in range(2):
            writer.snapshot(tmp_path, "model", {"w": tensor}, shared=True).write()
    assert list(locked.values()) == [max(tensor.numel(), 1) * tensor.element_size()]
    assert load_file(tmp_path / "model.safetensors")["w"].equal(tensor)
    writer.release()
    assert not locked


def test_a_sharded_write_takes_its_ranks_gpu_before_it_saves(tmp_path):
    calls, own = mock.Mock(), torch.device("cuda", 3)
    with (
        mock.patch.object(torch.accelerator, "set_device_index", calls.choose),
        mock.patch("torch.distributed.checkpoint.save", calls.save),
    ):
        _ShardedWrite({}, tmp_path, None, own).write()
    assert [name for name, _, _ in calls.mock_calls] == ["choose", "save"]
    calls.choose.assert_called_once_with(own)


def test_a_digest_keeps_its_low_bits_on_a_device_without_float64():
    digests = [torch.tensor(2**31 - it) for it in (1, 2)]  # equal in float32
    [found] = TorchTensors(torch.device("mps")).read_digests([digests])
    assert found[0] != found[1]


def _changed_orders():
    image, long = np.arange(24, dtype="f4").reshape(2, 3, 4), np.zeros(DIGEST_PIECE + 9, "i4")
    early, late = long.copy(), long.copy()
    early[3] = late[DIGEST_PIECE + 3] = 1
    tokens = [np.array([it]) for it in ([1, 0, 0, 1], [0, 1, 1, 0])]
    flips = [np.flip(image, axis).copy() for axis in range(3)]
    return [image, *flips, 2 * image, *tokens, early, late, np.zeros(0, "f4"), np.array([True])]


def test_a_devices_digest_shows_any_other_order(kit):
    tensors = dot_trainer(kit)._engine.tensors
    arrays = tensors.to_device(_changed_orders() * 2)
    if kit.name == "jax":
        from hookcore.backends.jax._tensors import _digests

        found = _digests(arrays).tolist()
    else:
        [found] = tensors.read_digests([list(map(tensors.device_digest, arrays))])
    half = len(arrays) // 2
    assert found[:half] == found[half:] and len(set(found)) == half


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_a_void_batch_is_masked_where_it_must_not_be_read(backend):
    def loss_fn(model, batch):
        x, mask = batch
        return {"loss": (model(x) * mask).sum() / mask.sum(), "weight": mask.sum()}

    trainer = dot_trainer(load_kit(backend), BackwardHook(3), loss_fn=loss_fn, lr=1.0)
    trainer._engine.tensors.is_on_host = False
    data = [(np.array([[2], [4]], "f4"), np.array(it, "f4")) for it in ([1, 1], [0, 0], [1, 0])]
    trainer.fit(data, max_epochs=1)
    assert w_of(trainer) == pytest.approx(-(2 + 4 + 2) / 3)


def test_a_sparse_gradient_is_masked_too():
    step = dot_trainer(load_kit("torch"))._state.optimizers.main()
    gradient = torch.tensor([[0.0], [torch.nan]]).to_sparse(1)
    assert step.masked(gradient, torch.tensor(True)).to_dense().tolist() == [[0], [0]]


def test_every_gpu_of_a_model_is_seeded_and_resumed():
    generators = [torch.Generator() for _ in range(3)]
    cuda = mock.Mock(
        manual_seed_all=lambda seed: [it.manual_seed(seed) for it in generators],
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    wrapper = nn.DataParallel(nn.Dropout())
    wrapper.device_ids = [0, 2]
    with mock.patch.object(torch, "get_device_module", lambda _: cuda):
        random = TorchRandom(GPU, other_devices(wrapper, GPU))
    random.seed(5)
    state, digest = random.get(), random.digest()
    wanted = torch.rand(3, generator=torch.Generator().manual_seed(5))
    assert torch.rand(3, generator=generators[2]).equal(wanted) and random.digest() != digest
    random.set(state)
    assert torch.rand(3, generator=generators[2]).equal(wanted)


def test_offloaded_shards_compute_on_their_meshs_device():
    shard = mock.Mock(device=torch.device("cpu"), device_mesh=mock.Mock(device_type="cuda"))
    with (
        mock.patch.object(_devices, "is_sharded", lambda it: it is shard),
        mock.patch.object(torch.cuda, "current_device", lambda: 3),
    ):
        assert _devices._automatic(mock.Mock(parameters=lambda: [shard])) == torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("dtype", "ranks", "wanted"),
    [(torch.float32, 1, "mps"), (torch.float64, 1, "cpu"), (torch.float32, 2, "cpu")],
)
def test_apples_gpu_is_taken_only_where_it_can_serve(monkeypatch, dtype, ranks, wanted):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert _devices._automatic(nn.Linear(1, 1, dtype=dtype)).type == wanted


def test_apples_gpu_gets_no_float64():
    with mock.patch.object(torch.Tensor, "to", lambda it, device: it):
        sent = TorchTensors(torch.device("mps")).to_device(torch.ones(1, dtype=torch.float64))
    assert sent.dtype == torch.float32


@pytest.mark.parametrize(("has_nccl", "wanted"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(monkeypatch, has_nccl, wanted):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert _ranks._backend_for(GPU) == wanted


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_deterministic_sets_pytorchs_switches(monkeypatch, request, dropout):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    with mock.patch.dict(os.environ):
        Trainer(nn.LSTM(1, 1, 2, dropout=dropout), None, None, deterministic=True)
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] in (":4096:8", ":16:8")
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.enabled == (not dropout)


def test_deterministic_sets_paddles_flags_on_a_gpu_and_refuses_elsewhere():
    from hookcore.backends.paddle import _tensors

    options = EngineOptions(deterministic=True)
    with mock.patch.object(_tensors, "paddle") as paddle:
        paddle.get_device.side_effect = ["gpu:0", "xpu:0"]
        _tensors.choose_device(options)
        with pytest.raises(UnsupportedError, match="xpu"):
            _tensors.choose_device(options)
    assert paddle.set_flags.call_args.args[0]["FLAGS_cudnn_deterministic"]


@pytest.mark.parametrize("fuse", [1, 2])
def test_deterministic_reaches_each_of_xlas_compilations(fuse):
    import jax

    compiled, jit = [], jax.jit

    def spy(function, **options):
        if (options.get("compiler_options") or {}).get("xla_gpu_deterministic_ops"):
            compiled.append(getattr(function, "func", function).__name__)
        return jit(function, **options)

    with mock.patch.object(jax, "jit", spy):
        trainer = dot_trainer(load_kit("jax"), deterministic=True, fuse=fuse)
        trainer.fit(ones(6), ones(1), max_epochs=1)
    assert w_of(trainer) == pytest.approx(-0.6)
    assert {"_update_alone", "_traced_evaluate", *["_loop"] * (fuse > 1)} <= set(compiled)


def test_paddles_loader_draws_its_seed_where_a_c_long_has_32_bits(monkeypatch):
    kit, randint = load_kit("paddle"), np.random.randint
    monkeypatch.setattr(np.random, "randint", lambda *a, dtype="i4": randint(*a, dtype=dtype))
    trainer = dot_trainer(kit)
    trainer.fit(kit.loader([np.ones(1, "f4")] * 4, 2), max_epochs=1)
    assert w_of(trainer) == pytest.approx(-0.2)


@pytest.mark.parametrize(("held", "count", "wanted"), [(0, 8, 3), (5, 8, 5), (0, 1, 0)])
def test_a_model_on_the_first_gpu_goes_to_the_local_ranks(monkeypatch, held, count, wanted):
    monkeypatch.setenv("LOCAL_RANK", "3")
    parameter = mock.Mock(device=torch.device("cuda", held))
    model = mock.Mock(["parameters"], parameters=lambda: iter([parameter]))
    with mock.patch.multiple(torch.accelerator, device_count=lambda: count, set_device_index=id):
        assert choose_device(model, EngineOptions()) == torch.device("cuda", wanted)


def test_a_rank_that_has_failed_does_not_wait_to_leave(monkeypatch):
    monkeypatch.setattr(_ranks.TorchRanks, "has_failed", False)
    monkeypatch.delattr("sys.last_value", raising=False)
    with mock.patch.object(_ranks, "dist") as dist, mock.patch.object(atexit, "register"):
        _ranks._leave()
        _ranks.TorchRanks.abandon(mock.Mock())
        _ranks._leave()
    assert dist.destroy_process_group.call_count == 1


@needs_gpu
def test_slices_and_packed_sequences_reach_the_gpu():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    batch = torch.arange(6.0).view(2, 3)[:, :1], torch.ones(1).expand(2), packed
    sliced, expanded, packed = TorchTensors(torch.device("cuda", 0)).to_device(batch)
    assert (sliced.tolist(), expanded.tolist()) == ([[0], [3]], [1, 1])
    assert (sliced.is_cuda, packed.data.is_cuda, packed.batch_sizes.is_cuda) == (True, True, False)


@needs_gpu
def test_parameters_on_two_devices_are_clipped_together():
    model = nn.ParameterList([torch.zeros(1, device=it) for it in ("cuda", "cpu")])
    optimizer, hooks = torch.optim.SGD(model.parameters(), 1), [BackwardHook(clip_norm=1)]
    trainer = Trainer(
        model, optimizer, lambda it, x: 3 * it[0].sum() + 4 * it[1].sum(), hooks=hooks
    )
    trainer.fit([torch.ones(1)], max_epochs=1)
    assert [it.item() for it in model] == pytest.approx([-0.6, -0.8])
