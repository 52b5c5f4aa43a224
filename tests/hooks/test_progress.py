import io
import logging
import os
import re
import struct
import sys
import threading
from contextlib import contextmanager, redirect_stderr, suppress
from types import SimpleNamespace

import pytest

from hookcore.conformance._fixtures import Crash, Stream, crash_after, dot_trainer, ones
from hookcore.hooks import LogHook, ProgressHook


@contextmanager
def root_handlers(*handlers):
    """pytest has handlers of its own there, which a user's program would not."""
    before, logging.root.handlers = logging.root.handlers, list(handlers)
    try:
        yield
        assert logging.root.handlers == list(handlers)
    finally:
        logging.root.handlers = before


@contextmanager
def terminal():
    """Makes stderr a real terminal. The list gets the lines that a person sees at the end."""
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    received, lines = [], []

    def drain():
        with suppress(OSError):  # how Linux reports that the other side has closed
            received.extend(iter(lambda: os.read(master, 65536), b""))

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        with open(slave, "w", encoding="utf-8") as stream, redirect_stderr(stream):
            yield lines
    finally:
        reader.join(30)
        os.close(master)
    for line in b"".join(received).decode().split("\n"):
        shown = ""
        for stroke in line.split("\r"):
            shown = stroke + shown[len(stroke) :]
        lines.extend(filter(None, [shown.strip()]))


@pytest.mark.parametrize("has_logging", [False, True])
def test_lines_stay_whole_above_one_bar(any_kit, has_logging):
    with terminal() as lines, root_handlers(*[logging.StreamHandler()] * has_logging):
        dot_trainer(any_kit, LogHook(3)).fit(ones(3), ones(2), max_epochs=2)
    assert [it.split("  ")[:3] for it in lines[:-1]] == [
        ["epoch 1/2", "step 3/6", "train/loss -0.1 (-0.1)"],
        ["epoch 1/2", "step 3/6", "val/loss -0.3"],
        ["epoch 2/2", "step 6/6", "train/loss -0.4 (-0.25)"],
        ["epoch 2/2", "step 6/6", "val/loss -0.6"],
    ]
    assert re.fullmatch(r"epoch 2: 100%\|█+\| 6/6 .*train/loss=-0.5 val/loss=-0.6\]", lines[-1])


def test_logging_to_a_file_stays_off_the_terminal(any_kit, tmp_path):
    handler = logging.FileHandler(tmp_path / "log")
    with terminal() as lines, root_handlers(handler):
        dot_trainer(any_kit).fit(ones(3), max_epochs=1)
    handler.close()
    assert len(lines) == 1 and "3/3" in lines[0]
    assert (tmp_path / "log").read_text().startswith("epoch 1/1  step 3/3")


def test_an_error_closes_the_bar_where_it_was(any_kit):
    with terminal() as lines, root_handlers(), pytest.raises(Crash):
        dot_trainer(any_kit, crash_after(2)).fit(ones(5), max_epochs=1)
    assert len(lines) == 1 and re.match(r"epoch 1: +40%.* 2/5 ", lines[0])


def test_a_stream_is_counted_and_a_prediction_leaves_no_bar(any_kit):
    with terminal() as lines, root_handlers():
        trainer = dot_trainer(any_kit, LogHook(None))
        trainer.fit(Stream(ones(3)), max_epochs=2)
        trainer.predict(ones(2))
    assert len(lines) == 1 and lines[0].startswith("epoch 2: 6step")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_pipe_gets_a_bar_only_in_a_notebook(any_kit, monkeypatch, in_notebook):
    import tqdm.auto  # noqa: F401  # it would take the stand-in for the real IPython

    shell = SimpleNamespace(kernel=object()) if in_notebook else None
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    bar = ProgressHook()
    trainer = dot_trainer(any_kit, bar, default_hooks=False)
    with redirect_stderr(io.StringIO()) as pipe:
        trainer.fit(ones(3), max_epochs=1)
    assert ("3/3" in pipe.getvalue()) == bool(pipe.getvalue()) == in_notebook
    assert "after_train_iter" not in bar.get_triggered_stages()
