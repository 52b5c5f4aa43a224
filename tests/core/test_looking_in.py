"""The commands that look into a run, and the range test's picture."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from xxhash import xxh3_64_intdigest

from hookcore._cli import main
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import dot_trainer, ones, rows
from hookcore.hooks import CheckpointHook, FingerprintHook


def test_diff_needs_no_framework_and_tells_nothing_to_compare_from_a_difference(any_kit, tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        dot_trainer(any_kit, FingerprintHook(), work_dir=tmp_path / name).fit(
            rows(1, value), max_epochs=1
        )
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'paddle', 'jax', 'numpy']))\n"
        "from hookcore._cli import main; sys.exit(main(['diff', 'a', 'b']))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "step 2: batch")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path)]) == 2


def test_diff_says_that_runs_agree_only_at_a_step_that_it_has_compared(any_kit, tmp_path, capsys):
    for name, values in {"a": (1, 1, 1, 1), "b": (2, 1, 1, 1), "c": (1, 1, 1, 2)}.items():
        trainer = dot_trainer(any_kit, CheckpointHook(2), work_dir=tmp_path / name)
        trainer.fit(rows(*values), max_epochs=1)
    for name, interval in (("b", "They may differ from the start."), ("c", "They agree at step 2")):
        capsys.readouterr()
        assert main(["diff", str(tmp_path / "a"), str(tmp_path / name)]) == 1
        assert interval in capsys.readouterr().out


WEIGHT = np.random.default_rng(0).normal(size=(64, 512)).astype("f4")
EDITS = {
    "doubled": WEIGHT * 2,
    "halved": WEIGHT / 2,
    "negated": -WEIGHT,
    "one bit": np.where(WEIGHT.max() == WEIGHT, np.nextafter(WEIGHT, 9), WEIGHT),
}


def test_a_digest_tells_edits_that_a_wrapping_sum_would_miss(any_kit):
    model = any_kit.mlp([(WEIGHT, np.zeros(512, "f4"))])
    trainer = any_kit.trainer(model, any_kit.optimizer(model, "sgd", 0.1), lambda *_: None)
    digests = trainer.digests()
    [name] = [name for name, it in trainer.parameters().items() if len(it.shape) == 2]
    shape, taken = trainer.parameters()[name].shape, []
    for weight in (WEIGHT, WEIGHT.copy(), *EDITS.values()):
        trainer.set_weights({name: weight.reshape(shape)})
        taken.append(digests.of_weights())
    first, *others = (it[digests.names.index(name)] for it in digests.read(taken))
    assert len(set(others)) == 1 + len(EDITS) and first == others[0]


def test_the_digests_for_accelerators_tell_edits_and_another_order(any_kit):
    tensors = dot_trainer(any_kit)._engine.tensors
    arrays = [WEIGHT, WEIGHT.copy(), WEIGHT[::-1].copy(), *EDITS.values()]
    arrays += [WEIGHT > 0, np.arange(5, dtype="i4"), np.arange(5, dtype="i4")[::-1].copy()]
    native = list(map(any_kit.tensor, arrays))
    if any_kit.name == "jax":
        tensors._is_on_host = False
        [[first, *others, text]] = tensors.read_digests([tensors.digests([*native, "a"])])
        assert text == xxh3_64_intdigest(b"'a'")
    else:
        first, *others = (int(tensors.device_digest(it)) for it in native)
    assert len(set(others)) == len(arrays) - 1 and first == others[0]


def test_a_batchs_digest_is_that_of_its_bytes_however_it_lies(any_kit):
    digests, tensor = dot_trainer(any_kit).digests(), any_kit.tensor(WEIGHT)
    cases = [(tensor, WEIGHT), (tensor[3:5], WEIGHT[3:5]), (tensor.T, WEIGHT.T)]
    cases += [(tensor[:, ::2], WEIGHT[:, ::2]), (tensor[2, 3], WEIGHT[2, 3]), (WEIGHT.T, WEIGHT.T)]
    cases += [(tensor[:0], WEIGHT[:0]), (any_kit.tensor(WEIGHT > 0), WEIGHT > 0)]
    for native, array in cases:
        [alone, beside] = digests.read([digests.of_batches([it]) for it in ([native], [native, 1])])
        assert alone[0] == beside[0] == xxh3_64_intdigest(array.tobytes())


class Moves:
    def __init__(self, x):
        self.store, self.itself = {"x": x}, self

    def to(self, device):
        return self


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Shaped(dict):
    shape = dtype = None


@pytest.mark.parametrize(
    "wrap",
    [
        Moves,
        Slotted,
        lambda x: Moves(Slotted(x)),
        lambda x: Shaped(x=x),
        lambda x: np.array([f"text {float(x.sum())}", object()], object),
        lambda x: np.array([np.ones(1), np.full(2, float(x.sum()))], object),
    ],
)
def test_a_changed_sample_shows_in_a_batch_of_any_class(any_kit, wrap):
    digests = dot_trainer(any_kit).digests()
    batches = [(WEIGHT, wrap(any_kit.tensor(np.full(2, it, "f4")))) for it in (1, 1, 2)]
    first, same, other = digests.read([digests.of_batches([it]) for it in batches])
    assert first == same != other


def sparse(name, kind, at, value):
    """A terabyte, if it were dense."""
    framework, shape = pytest.importorskip(name), [2**19, 2**19]
    make = framework.sparse_coo_tensor if name == "torch" else framework.sparse.sparse_coo_tensor
    tensor = make([[0, 1], [0, at]], [1.0, value], shape)
    return tensor.to_sparse_csr() if kind == "csr" else tensor


def nested(name, kind, at, value):
    torch = pytest.importorskip(name)
    parts = torch.tensor([1.0, 1.0, value]).split([at, 3 - at])
    return torch.nested.nested_tensor(list(parts), layout=getattr(torch, kind))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch calls these layouts prototypes
@pytest.mark.parametrize(
    ("make", "name", "kind"),
    [(sparse, name, kind) for name in ("torch", "paddle") for kind in ("coo", "csr")]
    + [(nested, "torch", kind) for kind in ("strided", "jagged")],
)
def test_a_sparse_or_nested_tensor_is_digested_as_it_is_stored(make, name, kind):
    tensors = [make(name, kind, *it) for it in ((1, 1.0), (1, 1.0), (2, 1.0), (1, 2.0))]
    trainer = dot_trainer(load_kit(name))
    digests = trainer.digests()
    on_host = [it for [it] in digests.read([digests.of_batches([it]) for it in tensors])]
    as_on_a_device = [int(trainer._engine.tensors.device_digest(it)) for it in tensors]
    for first, *others in (on_host, as_on_a_device):
        assert first == others[0] and len(set(others)) == 3


def test_an_object_that_only_comes_with_a_batch_is_not_searched(any_kit):
    class Tokenizer:
        def __init__(self):
            self.words = list("abc")

    digests = dot_trainer(any_kit).digests()
    [found] = digests.read([digests.of_batches([(WEIGHT, Tokenizer(), Tokenizer, None, len)])])
    assert found == [xxh3_64_intdigest(WEIGHT.tobytes()), 0, 0, 0, 0]


def test_a_loader_can_still_grow_a_tensor_that_has_had_its_digest_taken():
    torch = pytest.importorskip("torch")
    reused = torch.ones(2)
    dot_trainer(load_kit("torch")).digests().of_batches([(reused, "a text")])
    assert reused.resize_(1000).shape == (1000,)


def test_digests_of_two_methods_are_not_taken_for_a_difference(any_kit, tmp_path, capsys):
    stored = Path(__file__).parents[1] / "checkpoints" / "format_2" / any_kit.name / "run"
    lines = list(map(json.loads, (stored / "fingerprints.jsonl").read_text().splitlines()))
    for name in ("a", "b", "c"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "fingerprints.jsonl").write_text(
            "".join(f"{json.dumps(it)}\n" for it in lines)
        )
        lines[0].update(method="xxh3", weights="0 AAA=")
        lines[2].update(batch=0, update="0 AAA=", **{"loss": "7.0"} if name == "b" else {})
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert "batches and weights are not compared" in capsys.readouterr().out
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "c")]) == 1
    said = capsys.readouterr().out
    assert said.startswith("step 2: loss") and "not compared" in said and "the same" not in said


def test_the_quick_looks_at_generators_read_their_real_state(any_kit):
    digests = dot_trainer(any_kit).digests()
    for _ in range(700):
        python, numpy = random.getstate()[1], np.random.get_state()
        wanted = python[1] ^ python[-1], int(numpy[1][1]) ^ numpy[2]
        assert digests.of_generators()[:2] == wanted
        random.random(), np.random.random()


def status(folder, /, **changes):
    own = {"token": "t", "host": socket.gethostname(), "process": os.getpid(), "time": time.time()}
    where = {"folder": folder.stat().st_ino, "step": 5, "total": 10, "seconds left": 3725}
    (folder / ".live").write_text(json.dumps(own | where | changes))


@pytest.mark.parametrize(
    "changes", [{"process": 2**22 + 1}, {"host": "far", "time": 0}, {"folder": -1}]
)
def test_a_dead_silent_or_copied_run_is_not_alive(tmp_path, capsys, changes):
    status(tmp_path, **changes)
    assert main(["stop", str(tmp_path)]) == 1
    assert "No run is alive" in capsys.readouterr().err


def test_a_request_without_an_answer_is_withdrawn(tmp_path, capsys):
    status(tmp_path, host="far")
    assert (main(["inspect", str(tmp_path)]), main(["save", str(tmp_path), "--timeout=0.1"])) == (
        0,
        1,
    )
    out, error = capsys.readouterr()
    assert "at step 5 of 10, 1:02:05 left" in out and "withdrawn" in error
    assert os.listdir(tmp_path) == [".live"]


def test_the_range_test_is_drawn(any_kit, tmp_path):
    dot_trainer(any_kit).find_lr(ones(3), iters=20).plot(tmp_path / "range.png")
    assert len(Image.open(tmp_path / "range.png").getcolors(10**6)) > 10


def test_the_digest_of_a_tensor_is_that_of_its_bytes_however_they_lie():
    torch = pytest.importorskip("torch")
    from xxhash import xxh3_64_intdigest

    from hookcore.backends.torch._tensors import TorchTensors

    table = torch.arange(12).reshape(3, 4)
    tensors = [table, table.T, table[:1, 1], table[0, 0], table[:0], table > 4, (table * 1j).conj()]
    wanted = [xxh3_64_intdigest(it.resolve_conj().numpy().tobytes()) for it in tensors]
    assert TorchTensors(torch.device("cpu")).digests(tensors) == wanted
