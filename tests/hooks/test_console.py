"""Where hookcore's lines go, in real programs: pytest has handlers of its own on the root."""

import logging
import re
import subprocess
import sys

import pytest

from hookcore._cli import main
from hookcore.conformance._fixtures import On, dot_trainer, ones
from hookcore.hooks import LogHook

PRELUDE = """
import logging, warnings
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import dot_trainer, ones
from hookcore.hooks import CheckpointHook, LogHook

def fit(backend, *hooks, **options):
    dot_trainer(load_kit(backend), LogHook(1), *hooks, **options).fit(ones(1), max_epochs=1)
"""
LINE = "epoch 1/1  step 1/1"


def printed(folder, program):
    """The lines on stderr, without their times and figures."""
    command = [sys.executable, "-c", PRELUDE + program]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    text = re.sub(r"(?m)^\[[-\d :,]+\] \[ *(\w+)\] \S+ - ", r"PADDLE \1 ", result.stderr)
    return re.sub(r"  train/loss.*", "", text).splitlines()


def test_after_paddle(tmp_path):
    program = """
warnings.filterwarnings("ignore", "No ccache")
import paddle
fit("paddle")
fit("jax", CheckpointHook(1), work_dir="run")
logging.info("mine")
logging.getLogger("absl").warning("real")
logging.getLogger("absl").setLevel(logging.INFO)
logging.getLogger("absl").info("asked for")

logging.basicConfig(format="IGNORED %(message)s")
fit("paddle")

for logger in (logging.root, logging.getLogger("hookcore")):
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("ADDED %(message)s"))
    fit("paddle")
    logger.removeHandler(handler)

logging.root.handlers[0].setFormatter(logging.Formatter("CHANGED %(message)s"))
fit("paddle")
logging.basicConfig(format="FORCED %(message)s", force=True)
fit("paddle")
"""
    others = ["PADDLE INFO mine", "PADDLE WARNING real", "PADDLE INFO asked for"]
    set_up = [f"{it} {LINE}" for it in ("ADDED", "ADDED", "CHANGED", "FORCED")]
    assert printed(tmp_path, program) == [LINE, LINE, *others, LINE, *set_up]


def test_without_a_log_hook(tmp_path):
    program = """
import hookcore.backends.paddle
dot_trainer(load_kit("paddle"), default_hooks=False)
log = logging.getLogger("hookcore")
assert log.level == logging.NOTSET
log.warning("shown")
logging.root.setLevel(logging.WARNING)
log.info("hidden")
"""
    assert printed(tmp_path, program) == ["shown"]


@pytest.mark.parametrize("first", ["", "import orbax.checkpoint"])
def test_with_orbax_before_or_after(tmp_path, first):
    program = f"""
{first}
fit("jax", CheckpointHook(1), work_dir="run")
assert logging.root.handlers
fit("jax")
logging.warning("real")
logging.basicConfig(level=logging.INFO, force=True)
logging.getLogger("hookcore").info("set up")
"""
    assert printed(tmp_path, program) == [LINE, LINE, "WARNING:root:real", "INFO:hookcore:set up"]


def test_logging_that_was_set_up_before_the_frameworks(tmp_path):
    program = """
logging.basicConfig()
import hookcore.backends.paddle  # before Paddle itself, so there is no word of ccache
fit("paddle")
import orbax.checkpoint
fit("paddle")
"""
    assert printed(tmp_path, program) == [f"INFO:hookcore:{LINE}"] * 2


def test_caplog_gets_each_line_once(kit, caplog, capsys):
    with caplog.at_level(logging.INFO, "hookcore"):
        dot_trainer(kit).fit(ones(1), max_epochs=1)
    assert [it.message[: len(LINE)] for it in caplog.records if it.name == "hookcore"] == [LINE]
    assert LINE not in capsys.readouterr().err


def test_control_characters_are_shown_as_text(kit, tmp_path, caplog, capsys):
    name = "x\x1b[2J"
    for value in (1, 2):
        note = On(after_train_iter=lambda it, value=value: it.log({name: value}))
        options = {"work_dir": tmp_path / str(value), "config": {name: value}}
        with caplog.at_level(logging.INFO):
            dot_trainer(kit, note, LogHook(1), **options).fit(ones(1), max_epochs=1)
    texts = [caplog.text]
    for command in (["inspect", "1"], ["diff", "1", "2"]):
        main([command[0], *(str(tmp_path / it) for it in command[1:])])
        texts.append(capsys.readouterr().out)
    assert [("\x1b" in it, "x\\x1b[2J" in it) for it in texts] == [(False, True)] * 3
