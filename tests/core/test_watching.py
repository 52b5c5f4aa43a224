"""`hookcore inspect`, `report --watch`, the bar and the curves, for a run that goes on."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hookcore import History, NonFiniteError
from hookcore._cli import main
from hookcore._folder.attempts import attempts_in
from hookcore._report.runs import read_runs
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    mean_output,
    ones,
    rows,
)
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance.scenarios.hook_contract.watching import inspected
from hookcore.hooks import CheckpointHook, EvalHook, LogHook, OptunaHook, ProgressHook

FORMAT_2 = Path(__file__).parents[1] / "checkpoints" / "format_2"
SLOW_RUN = """
import sys, time
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, dot_trainer, ones
slowly = On(after_train_iter=lambda _: time.sleep(0.25))
dot_trainer(load_kit("torch"), slowly, work_dir=sys.argv[1]).fit(ones(999), max_epochs=1)
"""


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out.splitlines()


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_every_second_is_booked_once_over_a_crash(any_kit, tmp_path, monkeypatch):
    """The clock moves only by what is planted, so the parts are exact."""
    now = [0.0]
    for module in ("_state.time_spent", "_state.progress", "_run.training", "_trainer"):
        monkeypatch.setattr(f"hookcore.{module}.perf_counter", lambda: now[0])

    def takes(seconds):
        return lambda *_: now.append(now.pop() + seconds)

    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                takes(1)()
                yield batch

    def fit(*hooks):
        delays = On(
            after_init=takes(1000),
            before_train_iter=lambda it: takes(10 + 500 * (it.step == (it.resume_step or 0)))(),
            after_val_iter=takes(100),
            before_checkpoint=takes(0.5),
        )
        trainer = dot_trainer(
            any_kit, delays, CheckpointHook(3), EvalHook(3), *hooks, work_dir=tmp_path
        )
        trainer.fit(Slow(ones(3)), ones(1), max_epochs=2)

    with pytest.raises(Crash):
        fit(crash_after(5))
    fit()
    spent = inspected(tmp_path)["time"]
    assert sum(spent.values()) == now[0]
    assert (spent["train"], spent["evaluation"]) == (60, 200)
    # Two steps are lost, and the failed one had begun. Each takes 10, and its batch 1.
    assert (spent["data"], spent["lost"]) == (6, 3 * 11)
    assert spent["start"] == 2 * (1000 + 500) + 3  # the resume replays three batches
    assert spent["checkpoint"] >= 2 * 0.5


def test_the_parts_add_up_to_the_wall_time(any_kit, tmp_path):
    slowly = On(after_train_iter=lambda _: time.sleep(0.2))
    back = at_step(5, lambda it: None if it.resume_step else it.request_rollback(5))
    dot_trainer(any_kit).fit(ones(1), max_epochs=1)  # imports
    began = time.perf_counter()
    dot_trainer(any_kit, slowly, back, CheckpointHook(3), work_dir=tmp_path).fit(
        ones(8), max_epochs=1
    )
    wall, spent = time.perf_counter() - began, inspected(tmp_path)["time"]
    assert sum(spent.values()) == pytest.approx(wall, rel=0.02, abs=0.1)
    assert spent["lost"] >= 0.4


def test_a_live_run_shows_its_loss_and_a_kill_is_no_failure(tmp_path, capsys):
    def metrics():
        return (tmp_path / "attempts.jsonl").exists() and inspected(tmp_path)["metrics"]

    with subprocess.Popen([sys.executable, "-c", SLOW_RUN, tmp_path]) as process:
        try:
            assert list(wait_for(metrics)) == ["train/loss"]
            lines, alive = printed(capsys, tmp_path), inspected(tmp_path)
        finally:
            process.kill()
    assert (alive["status"], alive["step"] < 50) == ("running", True)
    assert lines[0].startswith("The run is alive") and lines[0].endswith("s a step.")
    dead = inspected(tmp_path)
    assert (dead["status"], dead["error"]) == ("killed", None)
    assert printed(capsys, tmp_path)[0].startswith("The run was killed in epoch 1, at step")


def test_the_record_that_a_kill_leaves_is_never_behind_a_checkpoint(any_kit, tmp_path):
    recorded = On(after_checkpoint=lambda *_: attempts_in(tmp_path)[-1].step)
    hooks = recorded, CheckpointHook(2, background=False)
    dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(6), max_epochs=1)
    assert recorded.seen[:3] == [2, 4, 6]


def test_an_error_names_its_step_and_the_line_that_replays_it(any_kit, tmp_path, capsys):
    trainer, train_data = dot_trainer(any_kit, work_dir=tmp_path), rows(1, 2, math.inf, 4)
    with pytest.raises(NonFiniteError):
        trainer.fit(train_data, max_epochs=1)
    assert printed(capsys, tmp_path)[0] == "The run has failed at step 3."
    names = {"trainer": dot_trainer(any_kit, work_dir=tmp_path), "train_data": train_data}
    assert eval(inspected(tmp_path)["error"]["replay"], names)[0].item() == math.inf


def test_an_errors_secrets_and_markup_stay_out(any_kit, tmp_path):
    def fail(_):
        raise OSError("https://me:hunter2@example.org/<script>")

    with pytest.raises(OSError, match="hunter2"):
        dot_trainer(any_kit, at_step(1, fail), work_dir=tmp_path).fit(ones(2), max_epochs=1)
    assert main(["report", str(tmp_path), "-o", str(page := tmp_path / "page.html")]) == 0
    assert "example.org/&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()
    assert not [it for it in tmp_path.glob("*.*") if b"hunter2" in it.read_bytes()]


def test_a_secret_of_the_config_stays_out_of_errors_and_reasons(any_kit, tmp_path):
    config = {"db": {"password": "hunter2\\x"}, "url": "s3://me:hunter3@a", "pwd": "1", "n": "bob"}
    text = "bob: hunter2\\x, 'hunter2\\\\x' and hunter3 failed 1 time"

    def fit(name, action):
        folder = tmp_path / name
        trainer = dot_trainer(any_kit, at_step(1, action), work_dir=folder, config=config)
        trainer.fit(ones(2), max_epochs=1)

    def fail(_):
        raise OSError(text)

    with pytest.raises(OSError, match="hunter2"):
        fit("a", fail)
    fit("b", lambda it: it.request_stop(text))
    masked = "bob: ***, '***' and *** failed 1 time"
    assert inspected(tmp_path / "a")["error"]["message"].splitlines()[0] == masked
    assert inspected(tmp_path / "b")["attempts"][0]["reason"] == masked
    assert not [it for it in tmp_path.rglob("*.*") if b"hunter" in it.read_bytes()]


def test_a_pruned_trial_has_not_failed(any_kit, tmp_path):
    optuna = pytest.importorskip("optuna")

    def prune(_):
        raise optuna.TrialPruned

    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=9)).ask()
    as_it_stops = [at_step(1, lambda it: it.request_stop("enough")), OptunaHook(trial, "val/loss")]
    for folder, hooks in {tmp_path / "a": as_it_stops, tmp_path / "b": [at_step(1, prune)]}.items():
        with pytest.raises(optuna.TrialPruned):
            dot_trainer(any_kit, *hooks, work_dir=folder).fit(ones(2), ones(1), max_epochs=1)
        run = inspected(folder)
        assert (run["status"], run["step"], run["error"]) == ("finished", 1, None)
        assert "pruned" in run["attempts"][0]["reason"]


def _fit_with_a_slow_forward_pass(kit, rank, folder):
    def loss_fn(model, batch):
        time.sleep(0.1 * rank)
        return mean_output(model, batch)

    model = kit.dot([0.0])
    kit.trainer(model, kit.optimizer(model, "sgd", 0.1), loss_fn, work_dir=folder).fit(
        ones(12), max_epochs=1
    )


def test_a_rank_with_a_slow_forward_pass_is_named(any_kit, tmp_path, capsys):
    on_ranks(any_kit, _fit_with_a_slow_forward_pass, tmp_path)
    assert "Rank 1 is the slowest" in "".join(printed(capsys, tmp_path))


def test_a_sweep_is_ranked_with_the_settings_that_differ(any_kit, tmp_path, capsys):
    for name, lr in {"a": 0.1, "b": 0.3, "c": 0.2}.items():
        options = {"work_dir": tmp_path / name, "config": {"lr": lr, "model": "dot"}, "lr": lr}
        dot_trainer(any_kit, **options).fit(ones(1), ones(1), max_epochs=1)
    with pytest.raises(Crash):
        dot_trainer(any_kit, crash_after(1), work_dir=tmp_path / "d").fit(ones(2), max_epochs=1)
    (tmp_path / "report.html").touch()
    head, *table = map(str.split, printed(capsys, *tmp_path.iterdir()))
    assert head[:6] == ["run", "status", "step", "val/loss", "train/loss", "lr"]
    assert [it[:4] for it in table[:2]] == [
        ["b", "finished", "1", "-0.3"],
        ["c", "finished", "1", "-0.2"],
    ]
    assert (table[3][:2], table[3][-1]) == (["d", "failed"], "Crash")
    upside_down = printed(capsys, *tmp_path.iterdir(), "--sort", "val/loss:max")
    assert [it[0] for it in upside_down[1:]] == list("acbd")
    assert main(["inspect", *map(str, tmp_path.iterdir()), "--sort", "val/los"]) == 1


def test_folders_of_earlier_releases_open(capsys):
    folders = sorted(it.parent for it in FORMAT_2.glob("**/checkpoints"))
    found = json.loads("".join(printed(capsys, *folders, "--json")))
    assert len(found) == len(folders) > 0
    assert {(it["status"], it["time"], it["step"] > 0) for it in found} == {(None, None, True)}


def test_a_refresh_reads_only_new_rows_and_notices_a_resume(tmp_path):
    def lines(steps, value):
        return "".join(f'{{"step": {it}, "a": {value}}}\n' for it in steps)

    (log := tmp_path / "metrics.jsonl").write_text(lines([1, 2], 1) + '{"step": 3, ')
    [run] = read_runs([tmp_path])
    log.write_text(lines([1], 9) + lines([2], 1) + lines([3, 4], 2))
    run.refresh()
    assert (run.series["a"].values.tolist(), run.unreadable_lines) == ([1, 1, 2, 2], 0)
    log.write_text(lines([1, 2], 1) + lines([3, 4, 5], 3))
    run.refresh()
    assert run.series["a"].values.tolist() == [1, 1, 3, 3, 3]


@pytest.mark.skipif(os.name == "nt", reason="It sends SIGINT.")
def test_a_watched_page_follows_the_log_until_ctrl_c(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text('{"step": 1, "first": 1}\n')
    page = tmp_path / "page.html"
    code = "import signal, sys; signal.signal(2, signal.default_int_handler)\n"
    code += "from hookcore._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "report", tmp_path, "-o", page, "--watch"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(page.exists)
            with log.open("a") as file:
                file.write('{"step": 2, "second": 1}\n')
            wait_for(lambda: "<h3>second" in page.read_text())
            assert "<body data-watched" in page.read_text()
            process.send_signal(signal.SIGINT)
            assert process.wait(100) == 0
        finally:
            process.kill()
    assert "<body>" in page.read_text()


def test_the_bar_has_the_first_loss_and_an_evaluations_total(any_kit, capsys):
    slowly = On(after_iter=lambda _: time.sleep(0.11))
    trainer = dot_trainer(any_kit, ProgressHook(True), LogHook(None), slowly, w=[7.0])
    trainer.fit(ones(2), max_epochs=1)
    first = next(it for it in capsys.readouterr().err.split("\r") if " 1/2 " in it)
    assert "train/loss=7" in first
    for call in (trainer.evaluate, trainer.predict):
        call(ones(5))
        assert " 3/5 " in capsys.readouterr().err


def test_a_history_with_columns_of_unequal_length_is_a_frame_and_a_plot(any_kit, tmp_path):
    history = dot_trainer(any_kit, EvalHook(2)).fit(ones(3), ones(1), max_epochs=2)
    frame = history.to_frame()
    assert (frame.index.name, frame.index.tolist()) == ("step", [2, 3, 4, 6])
    assert frame["val/loss"].tolist() == pytest.approx([-0.2, math.nan, -0.4, -0.6], nan_ok=True)
    history.add(6, {"$\\bad{$": 1.0})
    loss, odd = history.plot(tmp_path / "new/curves.png").axes
    assert [it.get_xdata().tolist() for it in loss.lines] in (
        [[3, 6], [2, 4, 6]],
        [[2, 4, 6], [3, 6]],
    )
    assert (tmp_path / "new/curves.png").read_bytes().startswith(b"\x89PNG") and len(odd.lines) == 1
    assert History().to_frame().empty and History().plot().axes == []


def test_a_real_kernel_shows_the_curves_as_they_grow(tmp_path):
    from jupyter_client.manager import KernelManager

    cell = SLOW_RUN.replace("sys.argv[1]", "None").replace("999", "3")
    manager, messages = KernelManager(transport="ipc", ip=str(tmp_path / "k")), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=str(tmp_path))
    try:
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready(100)
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=200)
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    pictures = [it["msg_type"] for it in messages if "image/png" in it["content"].get("data", {})]
    assert (pictures[0], *pictures[-2:]) == (
        "display_data",
        "update_display_data",
        "execute_result",
    )
