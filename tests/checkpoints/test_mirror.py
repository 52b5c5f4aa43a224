"""`remote=`, against an S3 server on loopback and against a plain folder."""

import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from hookcore import CheckpointError, ConfigError, HookcoreWarning
from hookcore._checkpoint.manifest import parse_manifest, verify
from hookcore._checkpoint.mirror import Mirror
from hookcore._checkpoint.remote import Remote
from hookcore._checkpoint.retention import Retention
from hookcore._checkpoint.store import Store
from hookcore.conformance._fixtures import On, at_step, dot_trainer, ones, scores, w_of
from hookcore.hooks import CheckpointHook, EvalHook, LrHook


class S3:
    """moto's server, behind a gate that can fail or hold requests and that lists the uploads."""

    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._gate, threaded=True)
        self.options = {
            "key": "dummy-key",
            "secret": "dummy-secret",
            "endpoint_url": f"http://127.0.0.1:{self.server.port}",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        self.accepting, self.refused = threading.Event(), threading.Event()
        self.reset()

    def reset(self):
        self.is_down, self.uploads = False, []
        self.accepting.set()
        self.refused.clear()

    def _gate(self, request, respond):
        if self.is_down:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            self.refused.set()
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        if request["REQUEST_METHOD"] == "PUT" and "/step-" in request["PATH_INFO"]:
            self.accepting.wait(60)
            self.uploads.append(request["PATH_INFO"].split("/", 3)[3])
        return self._moto(request, respond)

    def new_run(self):
        bucket = f"bucket-{os.urandom(4).hex()}"
        self.fs.mkdir(bucket)
        self.url = f"s3://{bucket}/run"

    def hook(self, every=1, **options):
        return CheckpointHook(every, remote=self.url, storage_options=self.options, **options)

    def names(self):
        return sorted(path.rpartition("/")[2] for path in self.fs.ls(self.url))

    def wait_for(self, step):
        deadline = time.monotonic() + 60
        while not self.fs.exists(f"{self.url}/{name(step)}/manifest.json"):
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture(scope="session")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    threading.Thread(target=s3.server.serve_forever, args=[0.05], daemon=True).start()
    yield s3
    s3.server.shutdown()


@pytest.fixture
def s3(server):
    server.new_run()
    yield server
    server.reset()


def name(step):
    return f"step-{step:08d}"


def fit(kit, work_dir, steps, *hooks, resume="auto"):
    trainer = dot_trainer(kit, *hooks, work_dir=work_dir)
    trainer.fit(ones(20), ones(1), max_iters=steps, resume=resume)
    return trainer


def test_an_empty_work_dir_resumes_from_the_mirror(kit, s3, tmp_path):
    fit(kit, tmp_path / "a", 2, s3.hook(None))
    files = verify(tmp_path / "a" / "checkpoints" / name(2))["files"]
    assert s3.uploads == [f"{name(2)}/{file}" for file in (*files, "manifest.json")]
    hook = s3.hook(None)
    trainer = fit(kit, tmp_path / "b", 2, hook)
    assert (trainer.resume_step, w_of(trainer)) == (2, pytest.approx(-0.2))
    assert len(s3.uploads) == len(files) + 1  # what it has fetched is not sent back


def test_retention_and_best_hold_across_machines(any_kit, s3, tmp_path):
    def run(machine, steps, **options):
        hook = s3.hook(keep=1, monitor="val/score", mode="min")
        values = scores([5, 1, 4, 3, 2])
        return fit(any_kit, tmp_path / machine, steps, hook, EvalHook(1), values, **options)

    run("a", 3)
    assert run("b", 5).checkpoint_steps() == [2, 5]
    assert s3.names() == [name(2), name(5)]
    assert run("a", 5).resume_step == 5  # the mirror is ahead of this machine
    assert run("c", 3, resume="best").resume_step == 2
    assert s3.names() == [name(2), name(3), f"superseded-{name(5)}"]
    s3.fs.get(f"{s3.url}/superseded-{name(5)}", str(tmp_path / "aside"), recursive=True)
    assert verify(tmp_path / "aside")["step"] == 5
    with pytest.raises(CheckpointError, match=r"mirror s3://.* already holds a run, at step 3"):
        run("d", 3, resume=False)


def test_a_step_that_is_saved_again_is_replaced_in_the_mirror(any_kit, s3, tmp_path):
    fit(any_kit, tmp_path / "a", 2, s3.hook())
    other = dot_trainer(any_kit, s3.hook(), LrHook(base_lr=0.5), work_dir=tmp_path / "a")
    other.fit(ones(20), max_iters=2, resume=tmp_path / "a" / "checkpoints" / name(1))
    assert s3.names() == [name(1), name(2)]
    assert w_of(fit(any_kit, tmp_path / "b", 2, s3.hook())) == pytest.approx(w_of(other))
    assert w_of(other) != pytest.approx(-0.2)


def test_a_stuck_upload_stalls_neither_training_nor_pruning(any_kit, s3, tmp_path):
    def release(trainer):
        assert not s3.uploads
        assert trainer.checkpoint_steps()[0] > 1
        s3.accepting.set()

    s3.accepting.clear()
    fit(any_kit, tmp_path, 6, s3.hook(keep=1), at_step(5, release))
    assert s3.names() == os.listdir(tmp_path / "checkpoints") == [name(6)]


def test_an_outage_is_reported_once_and_retried(any_kit, s3, tmp_path):
    def begin(trainer):
        s3.is_down = True

    def end(trainer):
        assert s3.refused.wait(60)
        s3.refused.clear()
        assert s3.refused.wait(60)
        s3.is_down = False
        s3.wait_for(2)  # with no further checkpoint to prompt it

    hooks = (s3.hook(2, background=False), at_step(1, begin), at_step(3, end))
    with pytest.warns(HookcoreWarning, match="Cannot upload to the mirror.*retried") as caught:
        trainer = fit(any_kit, tmp_path, 4, *hooks)
    assert len(caught) == 1
    assert trainer.checkpoint_steps() == [2, 4]
    assert s3.names() == [name(2), name(4)]


def test_the_last_wait_is_bounded_and_the_next_fit_catches_up(any_kit, s3, tmp_path):
    outage = at_step(1, lambda _: setattr(s3, "is_down", True))
    ended = On(after_run=lambda it: it.checkpoint_steps())
    with (
        pytest.warns(HookcoreWarning, match="Cannot upload"),
        pytest.raises(CheckpointError, match="is not up to date"),
    ):
        fit(any_kit, tmp_path, 2, s3.hook(remote_timeout=0.3), outage, ended)
    assert ended.seen == [[1, 2]]
    s3.is_down = False
    fit(any_kit, tmp_path, 2, s3.hook())
    assert s3.names() == [name(1), name(2)]


def test_a_step_that_the_start_could_not_see_is_not_displaced(any_kit, s3, tmp_path):
    fit(any_kit, tmp_path / "a", 4, s3.hook(4))
    fit(any_kit, tmp_path / "b", 16, s3.hook(4))
    before, s3.is_down = s3.names(), True
    back = On(before_run=lambda _: setattr(s3, "is_down", False))
    with (
        pytest.warns(HookcoreWarning, match="Only the checkpoints in"),
        pytest.raises(CheckpointError, match="has step 16 of this run"),
    ):
        fit(any_kit, tmp_path / "a", 8, s3.hook(4), back)
    assert s3.names() == before
    trainer = fit(any_kit, tmp_path / "a", 20, s3.hook(4))
    assert (trainer.resume_step, w_of(trainer)) == (16, pytest.approx(-2))


def test_of_two_runs_that_start_on_an_empty_mirror_the_later_ends(any_kit, s3, tmp_path):
    def the_other_run(trainer):
        fit(any_kit, tmp_path / "a", 3, s3.hook())
        uploads.extend(s3.uploads)

    uploads = []
    with pytest.raises(CheckpointError, match=r"belongs to another run.*has been saved"):
        fit(any_kit, tmp_path / "b", 9, s3.hook(), at_step(0, the_other_run, "before_train_iter"))
    assert (s3.names(), s3.uploads) == ([name(1), name(2), name(3)], uploads)
    assert Store(tmp_path / "b" / "checkpoints").steps()


def test_a_large_file_goes_up_in_parts_of_5_mib(s3, tmp_path):
    (tmp_path / "state.json").write_bytes(bytes(12 * 2**20))
    (tmp_path / "manifest.json").touch()
    Remote(s3.url, s3.options).upload(tmp_path, {"files": ["state.json"]}, name(1), bool)
    assert s3.uploads.count(f"{name(1)}/state.json") == 3


def test_an_unreachable_mirror_never_means_a_fresh_start(any_kit, s3, tmp_path):
    fit(any_kit, tmp_path / "a", 1, s3.hook())
    s3.is_down = True
    for resume in ("auto", "best", False):
        with pytest.raises(CheckpointError, match="Cannot reach the mirror"):
            fit(any_kit, tmp_path / "b", 2, s3.hook(), resume=resume)
    back = On(before_run=lambda _: setattr(s3, "is_down", False))
    with pytest.warns(HookcoreWarning, match="Only the checkpoints in"):
        assert fit(any_kit, tmp_path / "a", 2, s3.hook(), back).resume_step == 1


def test_a_misspelt_bucket_is_neither_taken_for_empty_nor_created(any_kit, s3, tmp_path):
    s3.url = "s3://misspelt/run"
    with pytest.raises(CheckpointError, match="Cannot reach the mirror"):
        fit(any_kit, tmp_path, 1, s3.hook())
    assert "misspelt" not in s3.fs.ls("")


def test_credentials_stay_out_of_messages(any_kit, s3, tmp_path):
    s3.url = "s3://someone:hunter2@bucket/run?token=sesame"
    with pytest.raises(CheckpointError, match="s3://bucket/run") as caught:
        fit(any_kit, tmp_path, 1, s3.hook())
    shown = "".join(traceback.format_exception(caught.value, limit=0))
    assert not any(secret in shown for secret in ("someone", "hunter2", "sesame"))


def test_damage_in_either_place_is_passed_over(any_kit, s3, tmp_path):
    fit(any_kit, tmp_path / "a", 3, s3.hook())
    os.truncate(tmp_path / "a" / "checkpoints" / name(3) / "state.json", 1)
    with pytest.warns(HookcoreWarning, match="set aside.*Using the mirror's step 3"):
        assert fit(any_kit, tmp_path / "a", 3, s3.hook()).resume_step == 3

    s3.fs.pipe_file(f"{s3.url}/{name(9)}/state.json", b"an upload that a kill cut short")
    s3.fs.rm_file(f"{s3.url}/{name(3)}/state.json")
    s3.fs.pipe_file(f"{s3.url}/{name(2)}/manifest.json", b"{")
    with pytest.warns(HookcoreWarning, match="s3://.*is damaged.*step 1 instead") as caught:
        assert fit(any_kit, tmp_path / "b", 1, s3.hook()).resume_step == 1
    assert len(caught) == 2
    assert s3.names() == [f"damaged-{name(2)}", f"damaged-{name(3)}", name(1)]

    s3.fs.pipe_file(f"{s3.url}/{name(1)}/state.json", b"{}")
    with pytest.raises(CheckpointError, match=r"No checkpoint .* can be loaded"):
        fit(any_kit, tmp_path / "c", 3, s3.hook())
    assert os.listdir(tmp_path / "c" / "checkpoints") == []


def test_a_remote_manifest_cannot_write_outside_its_folder(any_kit, tmp_path):
    mirror = tmp_path / "mirror"
    fit(any_kit, tmp_path / "a", 1, CheckpointHook(remote=mirror))
    (mirror / "planted").write_text("x")
    path = mirror / name(1) / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["files"]["../planted"] = {"size": 1, "crc32": "8cdc1683"}
    path.write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match="points outside its folder"):
        fit(any_kit, tmp_path / "b", 2, CheckpointHook(remote=mirror))
    assert list(tmp_path.rglob("planted")) == [mirror / "planted"]


def test_a_mirror_that_missed_a_rollback_does_not_undo_it(any_kit, tmp_path):
    mirror, run = tmp_path / "mirror", tmp_path / "run"
    fit(any_kit, run, 3, CheckpointHook(1, remote=mirror))
    fit(any_kit, run, 2, resume=run / "checkpoints" / name(1))
    assert fit(any_kit, run, 2, CheckpointHook(1, remote=mirror)).resume_step == 2
    assert fit(any_kit, tmp_path / "b", 2, CheckpointHook(1, remote=mirror)).resume_step == 2


@pytest.mark.parametrize(
    ("remote", "message"),
    [("nonsense://run", "not known"), ("memory://a/*", "expand"), ("{}/checkpoints", "own folder")],
)
def test_a_remote_that_cannot_work_is_refused(any_kit, tmp_path, remote, message):
    with pytest.raises(ConfigError, match=message):
        fit(any_kit, tmp_path, 1, CheckpointHook(remote=remote.format(tmp_path)))


@pytest.mark.parametrize("steps", [(5, 5, 5), (5, 3, 4)], ids=["replaced", "superseded"])
def test_the_mirror_is_loadable_between_any_two_operations(steps, tmp_path, monkeypatch):
    store, root = Store(tmp_path / "checkpoints"), tmp_path / "mirror"
    loadable = []

    def is_whole(folder):
        try:
            return bool(verify(folder))
        except CheckpointError:
            return False

    def watched(operation):
        def call(*arguments, **options):
            operation(*arguments, **options)
            loadable.append(any(map(is_whole, root.glob("step-*"))))

        return call

    for serial, step in enumerate(steps):
        staging = store.staging(step, serial)
        staging.mkdir(parents=True)
        (staging / "state.json").write_text(str(serial))
        facts = {"backend": "none", "step": step, "epoch": 0, "world_size": 1, "score": None}
        store.commit(staging, facts)
        store.prune(retention := Retention("unnamed", 1, 0, is_given=True, rolls_back=False))
        mirror = Mirror(Remote(str(root), None), store, 120)
        mirror.committed(facts)
        mirror.start(lambda: None, retention, max(steps))
        assert mirror.finish() is None
        assert [it.name for it in root.glob("step-*")] == [name(step)]
        assert (root / name(step) / "state.json").read_text() == str(serial)
        for method in ("put_file", "rm_file", "rm", "mv") if serial == 0 else ():
            monkeypatch.setattr(LocalFileSystem, method, watched(getattr(LocalFileSystem, method)))
    assert len(loadable) >= 8
    assert all(loadable)


def test_a_kill_while_a_step_is_replaced_leaves_its_spare_to_resume_from(any_kit, tmp_path):
    mirror = tmp_path / "mirror"
    fit(any_kit, tmp_path / "a", 2, CheckpointHook(remote=mirror))
    shutil.copytree(mirror / name(2), mirror / f"{name(2)}.new")
    (mirror / name(2) / "manifest.json").unlink()
    assert fit(any_kit, tmp_path / "b", 2, CheckpointHook(remote=mirror)).resume_step == 2
    assert os.listdir(mirror) == [name(2)]
    verify(mirror / name(2))


def test_a_file_system_like_sftp_shows_progress_and_connects_again(any_kit, tmp_path, monkeypatch):
    class Sftp(LocalFileSystem):
        """It connects once, and its `put_file` reports nothing."""

        protocol, put_file = ("sftp",), None
        _strip_protocol = staticmethod(lambda path: path.removeprefix("sftp://"))

        def _open(self, path, mode="rb", **options):
            if "step-" in path and mode == "wb" and self is connections.setdefault("first", self):
                raise ConnectionResetError
            return super()._open(path, mode, **options)

    connections = {}
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "sftp", Sftp)
    hook = CheckpointHook(remote=f"sftp://{tmp_path}/mirror")
    with pytest.warns(HookcoreWarning, match="ConnectionResetError"):
        dot_trainer(any_kit, hook, work_dir=tmp_path / "run").fit(ones(2), max_epochs=1)
    assert verify(tmp_path / "mirror/step-00000002")["step"] == 2


def test_an_upload_and_a_resume_read_only_the_newest_manifests(any_kit, tmp_path, monkeypatch):
    def note(content, where, step=None):
        read.append((threading.current_thread().name, int(json.loads(content)["step"])))
        return parse_manifest(content, where, step)

    def after_the_upload(trainer):
        deadline = time.monotonic() + 60
        while not (tmp_path / "mirror" / name(trainer.step) / "manifest.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def fit(steps):
        saves = CheckpointHook(1, keep=None, background=False, remote=str(tmp_path / "mirror"))
        waits = On(before_train_iter=lambda it: it.step and after_the_upload(it))
        dot_trainer(any_kit, saves, waits, work_dir=tmp_path / "run").fit(ones(20), max_iters=steps)

    fit(6)
    read = []
    for module in ("manifest", "remote"):
        monkeypatch.setattr(f"hookcore._checkpoint.{module}.parse_manifest", note)
    fit(12)
    early = [it for it in read if it[1] < 6]
    assert sorted(early) == sorted([("hookcore-mirror", step) for step in range(1, 6)] * 2)
    assert sorted(os.listdir(tmp_path / "mirror")) == list(map(name, range(1, 13)))


def test_a_damaged_newest_step_falls_back_to_an_earlier_one_of_the_mirror(any_kit, tmp_path):
    def fit(steps):
        saves = CheckpointHook(1, keep=None, background=False, remote=str(tmp_path / "mirror"))
        trainer = dot_trainer(any_kit, saves, work_dir=tmp_path / "run")
        trainer.fit(ones(9), max_iters=steps)
        return trainer

    fit(4)
    local = tmp_path / "run" / "checkpoints"
    for folder in (local / name(2), local / name(3), tmp_path / "mirror" / name(4)):
        shutil.rmtree(folder)
    (local / name(4) / "state.json").write_text("{}")
    with pytest.warns(HookcoreWarning, match="Using the mirror's step 3"):
        trainer = fit(5)
    assert (trainer.resume_step, w_of(trainer)) == (3, pytest.approx(-0.5))
