"""A run in Keras that is killed ends with the unbroken run's bits."""

import collections
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from hookcore import CheckpointError, HookcoreWarning
from hookcore.backends.keras import HookCallback
from hookcore.conformance._fixtures import Crash, On, at_step, crash
from hookcore.hooks import CheckpointHook, ModelEmaHook, RollbackHook


def end():
    raise Crash


@pytest.mark.parametrize("kind", ["arrays", "dataset", "loader", "steps", "generator"])
def test_a_run_that_fails_again_and_again(jobs, kind, tmp_path):
    unbroken, history = jobs.long_run(kind, tmp_path / "unbroken")
    for step in (2, 7, 12, 13):  # 12 is the end of an epoch
        with pytest.raises(Crash):
            jobs.long_run(kind, tmp_path / "run", jobs.EndAt(step, end))
    steps = On(after_train_iter=lambda it: it.step)
    resumed, its_history = jobs.long_run(kind, tmp_path / "run", jobs.EndAt(-1, end), steps)
    assert steps.seen[0] == 14
    assert (jobs.bits(resumed), its_history) == (jobs.bits(unbroken), history)


def test_a_process_that_is_killed_in_mid_epoch(jobs, tmp_path):
    """The resumed run is compared with Keras alone, too."""
    command = [sys.executable, jobs.path, "dataset", tmp_path / "run", "9"]
    assert subprocess.run(command, timeout=200).returncode == -signal.SIGKILL
    steps = On(after_train_iter=lambda it: it.step)
    resumed, history = jobs.long_run("dataset", tmp_path / "run", jobs.EndAt(-1, end), steps)
    unbroken, expected = jobs.long_run("dataset", tmp_path / "unbroken")
    assert steps.seen[0] == 10
    assert (jobs.bits(resumed), history) == (jobs.bits(unbroken), expected)


@pytest.mark.parametrize("stage", ["after_train_iter", "after_val_iter"])
def test_a_resumed_run_is_that_of_keras_alone(jobs, stage, tmp_path):
    def run(*callbacks):
        model = jobs.network()
        model.fit(**jobs.data("loader"), epochs=3, verbose=0, callbacks=callbacks)
        return jobs.bits(model), model.history.history

    def callback(*hooks):
        return HookCallback([CheckpointHook(5), *hooks], work_dir=tmp_path)

    with pytest.raises(Crash):
        run(callback(at_step(12, crash, stage)))
    assert run(callback()) == run()


def test_a_dataset_with_workers(jobs, tmp_path):
    class Rows(keras.utils.PyDataset):
        num_batches = 5

        def __getitem__(self, index):
            return jobs.X[8 * index : 8 * index + 8], jobs.Y[8 * index : 8 * index + 8]

    def run(workers, *callbacks):
        (model := jobs.network()).fit(Rows(workers), epochs=2, verbose=0, callbacks=callbacks)
        return jobs.bits(model)

    with pytest.raises(Crash):
        run(2, HookCallback([CheckpointHook(1), at_step(8, crash)], work_dir=tmp_path))
    assert run(2, HookCallback([CheckpointHook(1)], work_dir=tmp_path)) == run(1)


@pytest.mark.parametrize("has_state", [True, False])
def test_a_dataset_with_hidden_progress_is_exact_or_warns(jobs, has_state, tmp_path):
    class Growing(keras.utils.PyDataset):
        num_batches = 2

        def __init__(self):
            super().__init__()
            self.progress = collections.UserDict(epochs=0)
            if has_state:
                self.state_dict, self.load_state_dict = (
                    self.progress.data.copy,
                    self.progress.update,
                )

        def __getitem__(self, index):
            return (np.full((1, 1), self.progress["epochs"], "f4"),) * 2

        def on_epoch_end(self):
            self.progress["epochs"] += 1

    def run(*hooks):
        callback = HookCallback([CheckpointHook(1), *hooks], work_dir=tmp_path)
        (model := jobs.line()).fit(Growing(), epochs=3, verbose=0, callbacks=[callback])
        return jobs.w_of(model)

    with pytest.raises(Crash):
        run(jobs.EndAt(3, end))
    if has_state:
        assert run() == pytest.approx(-0.1 * 2 * (1 + 2 + 3))
    else:
        with pytest.warns(HookcoreWarning, match="does not start with the batch"):
            run()


def test_a_run_that_keras_has_stopped_stays_stopped(jobs, tmp_path):
    def run(patience):
        model, data = jobs.line(), jobs.ones(2) | {"validation_data": (jobs.ones(1)["x"],) * 2}
        stopper = keras.callbacks.EarlyStopping(
            mode="max", patience=patience, restore_best_weights=True
        )
        callback = HookCallback(work_dir=tmp_path)
        model.fit(**data, epochs=9, verbose=0, callbacks=[stopper, callback])
        return callback.trainer.step, jobs.w_of(model)

    np.testing.assert_allclose([run(1), run(1), run(3)], [(4, -0.2), (4, -0.2), (8, -0.2)])


def test_other_arrays_are_another_experiment(jobs, tmp_path):
    def run(x, epochs):
        callbacks = [HookCallback(work_dir=tmp_path)]
        jobs.network().fit(x, jobs.Y, epochs=epochs, verbose=0, callbacks=callbacks)

    run(jobs.X, 1)
    with pytest.raises(CheckpointError, match="the training data is other data"):
        run(jobs.X + 1, 2)


def test_a_rollback_leaves_out_the_bad_batch(jobs, tmp_path):
    x = np.array([[1], [1], [1], [np.nan], [1], [1]], "f4")
    callback = HookCallback([CheckpointHook(2), RollbackHook()], work_dir=tmp_path)
    model = jobs.line()
    model.fit(x, x, batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
    assert jobs.w_of(model) == pytest.approx(-0.1 * callback.trainer.step)
    assert callback.trainer.step in (4, 5)


def test_the_command_line_exports_and_reports_without_keras(jobs, tmp_path):
    callback = HookCallback([ModelEmaHook(0.5)], work_dir=tmp_path / "run")
    jobs.line().fit(**jobs.ones(2), verbose=0, callbacks=[callback])
    [checkpoint] = (tmp_path / "run" / "checkpoints").glob("step-*")
    code = "import sys; sys.modules['keras'] = None; from hookcore._cli import main; main()"
    for arguments in (
        ["export", "--ema", checkpoint, tmp_path / "ema.safetensors"],
        ["report", tmp_path / "run"],
    ):
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=tmp_path)
    assert load_file(tmp_path / "ema.safetensors")["line.kernel"].item() == pytest.approx(-0.125)
    [page] = tmp_path.rglob("*.html")
    assert "train/loss" in page.read_text()


@pytest.mark.parametrize("order", [1, -1])
def test_a_csv_logger_keeps_the_rows_from_before_a_resume(jobs, order, tmp_path):
    def run(name, *more):
        callbacks = [keras.callbacks.CSVLogger(tmp_path / name, ";"), *more][::order]
        data = jobs.ones(2) | {"validation_data": (jobs.ones(1)["x"],) * 2, "validation_freq": 2}
        jobs.line().fit(**data, epochs=5, verbose=0, callbacks=callbacks)
        return (tmp_path / name).read_text()

    def callback(step, folder="run", **options):
        hooks = [CheckpointHook(3, keep=9), jobs.EndAt(step, end)]
        return HookCallback(hooks, work_dir=tmp_path / folder, **options)

    wanted = run("alone.csv")
    (tmp_path / "log.csv").write_text("epoch;other\n0;1\n1;2\n")
    with pytest.raises(Crash):
        run("log.csv", callback(9))
    assert run("log.csv", callback(-1)) == wanted
    assert run("log.csv", callback(-1)) == wanted  # a finished run
    earlier = next((tmp_path / "run").rglob("step-*3"))
    assert run("log.csv", callback(-1, "branch", resume=earlier)) == wanted


def test_what_a_callback_does_as_an_epoch_begins_is_done_once(jobs, tmp_path):
    class Restart(keras.callbacks.Callback):
        count = 0

        def on_epoch_begin(self, epoch, logs=None):
            self.count += 1
            self.model.set_weights([it * 0.5 + self.count for it in self.model.get_weights()])
            self.model.optimizer.momentums[0].assign([[0.0]])

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def run(*callbacks):
        model = jobs.line(keras.optimizers.SGD(0.1, momentum=0.5))
        model.fit(**jobs.ones(3), epochs=3, verbose=0, callbacks=[Restart(), *callbacks])
        return jobs.w_of(model)

    with pytest.raises(Crash):
        run(HookCallback([CheckpointHook(1), jobs.EndAt(4, end)], work_dir=tmp_path))
    assert run(HookCallback([CheckpointHook(1), jobs.EndAt(-1, end)], work_dir=tmp_path)) == run()


@pytest.mark.parametrize("kind", ["frame", "paths", "objects", "records"])
def test_a_dataset_that_shuffles_its_own_samples(jobs, kind, tmp_path):
    class Files(keras.utils.PyDataset):
        num_batches = 3

        def __init__(self):
            super().__init__()
            self.frame = pd.DataFrame({"name": [*"012345"], "row": range(6)})
            self.paths = list(map(Path, "012345"))
            self.objects = np.array([*"012345"], object)
            self.records = [{"row": it} for it in range(6)]

        def __getitem__(self, index):
            rows = {
                "frame": list(self.frame["row"]),
                "paths": [int(it.name) for it in self.paths],
                "objects": list(map(int, self.objects)),
                "records": [it["row"] for it in self.records],
            }[kind][2 * index : 2 * index + 2]
            return jobs.X[rows], jobs.Y[rows]

        def on_epoch_end(self):
            self.frame = self.frame.sample(frac=1).reset_index(drop=True)
            for held in (self.paths, self.objects, self.records):
                np.random.shuffle(held)

    def run(*callbacks):
        (model := jobs.network()).fit(Files(), epochs=3, verbose=0, callbacks=callbacks)
        return jobs.bits(model)

    with pytest.raises(Crash):
        run(HookCallback([CheckpointHook(1), jobs.EndAt(4, end)], work_dir=tmp_path))
    assert run(HookCallback([CheckpointHook(1), jobs.EndAt(-1, end)], work_dir=tmp_path)) == run()
