"""`hookcore inspect`, `verify` and `export`."""

import os
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from hookcore._checkpoint.manifest import read_manifest, seal
from hookcore._cli import main
from hookcore.conformance._fixtures import dot_trainer, ones, scores
from hookcore.hooks import CheckpointHook, EvalHook, ModelEmaHook


@pytest.fixture
def run(any_kit, tmp_path):
    hook = CheckpointHook(1, monitor="val/score", mode="max")
    hooks = (hook, EvalHook(1), scores([0.1, 0.75, 0.5]))
    dot_trainer(any_kit, *hooks, work_dir=tmp_path / "run").fit(ones(9), ones(1), max_iters=3)
    return tmp_path / "run"


@pytest.fixture
def hookcore(capsys):
    def call(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return call


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_inspect_lists_a_run_or_one_checkpoints_files(run, hookcore):
    code, text = hookcore("inspect", run)
    assert (code, text.splitlines()[0]) == (0, "The run has finished in epoch 1, at step 3 of 3.")
    best = text.splitlines()[-2].split()
    assert best[:5] == ["step-00000002", "2", "1", "torch", "1"]
    assert best[-3:] == ["val/score", "0.75", "(best)"]
    code, text = hookcore("inspect", run / "checkpoints" / "step-00000001")
    assert code == 0
    assert "model.safetensors" in text
    assert "step-00000002" not in text


def test_verify_names_each_fault_and_nothing_is_changed(run, hookcore, tmp_path):
    assert hookcore("verify", run)[0] == 0
    first, second, third = sorted((run / "checkpoints").iterdir())
    os.truncate(third / "model.safetensors", 9)
    (second / "manifest.json").unlink()
    (run / "checkpoints" / ".partial-00000004-1").mkdir()
    before = contents(run)
    code, text = hookcore("verify", run)
    assert code == 1
    assert all(it in text for it in ("has 9 bytes", "no manifest.json", "1 good, 2 bad"))
    assert [hookcore("verify", it)[0] for it in (first, second, third)] == [0, 1, 1]
    assert "no manifest.json" in hookcore("inspect", run)[1]
    assert "Using step 1 instead" in hookcore("export", run, tmp_path / "out.safetensors")[1]
    assert hookcore("export", third, tmp_path / "not.safetensors")[0] == 1
    assert contents(run) == before


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_nothing_to_look_at_is_a_failure(command, hookcore, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file", tmp_path / "absent"):
        code, text = hookcore(command, path)
        assert code == 1
        assert str(path) in text


@pytest.mark.parametrize("command", ["inspect", "verify", "export"])
def test_a_path_near_the_right_one_gets_advice(command, run, hookcore, tmp_path):
    def fault(path):
        code, text = hookcore(command, path, *[tmp_path / "w.safetensors"] * (command == "export"))
        assert code == 1
        return text

    assert f"such as {run}?" in fault(tmp_path)
    file = tmp_path / "version_0" / "checkpoints" / "last.ckpt"
    file.parent.mkdir(parents=True)
    file.touch()
    assert all(f"such as {file}." in fault(it) for it in file.parents[:2])
    if command != "export":
        assert "`hookcore export` reads its weights" in fault(file)
    if command != "inspect":
        shutil.rmtree(run / "checkpoints")  # which leaves what a host's work_dir has
        assert "at step 3. Inside a trainer such as Lightning" in fault(run)


def test_export_does_not_write_safetensors_under_a_pickles_name(run, hookcore, tmp_path):
    code, text = hookcore("export", run, tmp_path / "model.pt")
    assert (code, "model.safetensors" in text) == (1, True)
    assert not (tmp_path / "model.pt").exists()


def test_inspect_and_verify_need_no_framework(run):
    script = (
        "import sys; sys.modules.update(torch=None, paddle=None, jax=None, fsspec=None)\n"
        "from hookcore._cli import main\n"
        "sys.exit(main(['inspect', sys.argv[1]]) or main(['verify', sys.argv[1]]))"
    )
    done = subprocess.run([sys.executable, "-c", script, run], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert b"3 good, 0 bad" in done.stdout


def test_export_writes_the_weights_or_their_average(kit, hookcore, tmp_path):
    dot_trainer(kit, ModelEmaHook(0.5), work_dir=tmp_path).fit(ones(2), max_epochs=1)
    out = tmp_path / "new" / "out.safetensors"
    for options, w in (([], -0.2), (["--ema"], -0.125)):
        assert hookcore("export", tmp_path / "checkpoints" / "step-00000002", out, *options)[0] == 0
        assert {name: it.tolist() for name, it in load_file(out).items()} == {
            "w": [pytest.approx(w)]
        }


def test_export_refuses_what_it_cannot_do(run, hookcore, tmp_path):
    checkpoint, out = tmp_path / "copy", tmp_path / "out.safetensors"
    shutil.copytree(run / "checkpoints" / "step-00000003", checkpoint)
    assert "no EMA weights" in hookcore("export", checkpoint, out, "--ema")[1]
    assert (
        "a file of the checkpoint" in hookcore("export", checkpoint, checkpoint / "state.json")[1]
    )
    facts = read_manifest(checkpoint)
    for backend in ("this", "..this", "torch._trainer"):
        (checkpoint / "manifest.json").unlink()
        seal(checkpoint, {**facts, "backend": backend})
        code, text = hookcore("export", checkpoint, out)
        assert (code, "this command knows jax, keras, paddle, torch" in text) == (1, True)
    assert "this" not in sys.modules
    assert not out.exists()


def test_export_takes_the_weights_that_scored_best(any_kit, tmp_path):
    best = CheckpointHook(monitor="val/score", mode="min")
    trainer = dot_trainer(any_kit, best, ModelEmaHook(0.5), scores([3, 1, 2]), work_dir=tmp_path)
    trainer.fit(ones(1), ones(1), max_epochs=3)
    assert main(["export", str(tmp_path), str(tmp_path / "best.safetensors"), "--best"]) == 0
    assert load_file(tmp_path / "best.safetensors")["w"] == pytest.approx([-0.125])
