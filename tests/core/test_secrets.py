"""Which settings are masked."""

import json
import shutil
from pathlib import Path

import pytest

from hookcore._cli import main
from hookcore._contracts.config import secrets_of
from hookcore.checks import flattened, without_secrets
from hookcore.conformance._fixtures import On, dot_trainer, ones

DRAWN = "a1B2" * 8


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "hf_token",
        "HF_TOKEN",
        "hub-token",
        "use_auth_token",
        "accessToken",
        "slack_token",
        "api_key",
        "apiKey",
        "APIKey",
        "apikey",
        "OPENAI_API_KEY",
        "wandb_key",
        "aws_secret_access_key",
        "aws_access_key_id",
        "client_secret",
        "password",
        "db.passwd",
        "pwd",
        "private_key",
        "credentials",
        "Authorization",
        "auth",
        "connection_string",
    ],
)
def test_a_secret_is_known_by_its_name(name):
    assert without_secrets({"a": [{name: "hunter2"}]}) == {"a": [{name: "***"}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(it, "gpt2") for it in ("tokenizer", "tokenizer_name", "author", "monkey", "keyword")],
        *[(it, "EOS") for it in ("eos_token", "pad_token", "token_type", "label_key", "key")],
        ("max_tokens", 512),
        ("eos_token_id", 2),
        ("think_token", "<think>"),
        ("use_auth_token", True),
        ("hf_token", None),
        ("special_tokens", ["<a>", "b"]),
        ("commit", DRAWN),
        ("data", "abfs://container@account/path"),
        ("data", "http://host:8080/users/me@home"),
        ("url", "https://host/x?split=train&max_tokens=5"),
    ],
)
def test_a_setting_stays(name, value):
    assert without_secrets({name: value}) == {name: value}


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        ("s3://key:a/b@c@bucket/run", "s3://key:***@bucket/run"),
        ("redis://:pw@host", "redis://:***@host"),
        (f"https://{DRAWN}@github.com/x", "https://***@github.com/x"),
        ("https://host/x?api_key=pw&n=1", "https://host/x?api_key=***&n=1"),
        ("https://host/x?X-Amz-Date=1&X-Amz-Signature=pw", "https://host/x?***"),
        ("host=db password=pw", "host=db password=***"),
        (
            "train.py --lr 1 --hf-token pw --api_key=pw",
            "train.py --lr 1 --hf-token *** --api_key=***",
        ),
        (["--hf_token", "pw", "--lr", "1"], ["--hf_token", "***", "--lr", "1"]),
        (f"use hf_{DRAWN}", "use ***"),
        ("Bearer pw", "Bearer ***"),
        ({"mapbox_key": DRAWN, "password": 1234}, {"mapbox_key": "***", "password": "***"}),
    ],
)
def test_a_secret_is_known_by_its_form(given, masked):
    assert without_secrets({"x": given}) == {"x": masked}


@pytest.mark.parametrize(
    "text",
    [
        "Bad options {{'lr': '0.1', 'api_key': '{}'}}",
        'Bad options {{"eos_token": "stop", "password":"{}"}}',
        "Command '['train', '--hf-token', '{}', '--name', 'a']' returned 1",
        """Call(extra='{{"api_key": "{}"}}')""",
    ],
)
def test_a_quoted_secret_in_a_message_is_masked(text):
    assert without_secrets(text.format("open sesame")) == text.format("***")


def test_a_quoted_argument_is_masked_past_its_spaces():
    assert without_secrets("Client(api_key='open sesame' retries=2)") == (
        "Client(api_key=*** retries=2)"
    )


@pytest.mark.parametrize(
    "config",
    [
        lambda it: {"token_hf": it, "key_openai": it, "tokens": [it], "oauth": it},
        lambda it: {"db": {"pass": it, "login_pw": it, "passcode": it, "auth_header": it}},
        lambda it: {"env": [{"name": "HF_TOKEN", "value": it}, {"name": "MODE", "value": "a"}]},
        lambda it: {"headers": [["X-Api-Key", it], ["Accept", "text/html"]]},
        lambda it: {"a": f"Authorization: Basic {it}", "b": f"x: 1\npassword: {it}\n"},
        lambda it: {"a": f"token = {it}", "b": f"password = '{it}'"},
        lambda it: {"a": f"https://discord.com/api/webhooks/{it}"},
        lambda it: {"a": f"https://api.telegram.org/bot{it}/sendMessage"},
    ],
)
def test_secrets_as_other_tools_write_them(config):
    assert without_secrets(config(DRAWN)) == config("***")
    assert secrets_of(config(DRAWN)) == {DRAWN}


def test_what_only_resembles_those_stays():
    config = {
        "cls_pw": 1.5,
        "forward_pass": "fast",
        "key_metric": "val_accuracy_top1_macro",
        "token_dir": "data/tokens_v2/train_set",
        "columns": ["token", "lemma"],
        "prompt": "The next token: something. The password = unknown.",
    }
    assert without_secrets(config) == config


def test_a_secret_of_the_environment_is_not_recorded(any_kit, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_PASSWORD", "open sesame")
    monkeypatch.setenv("DISABLE_IMPLICIT_TOKEN", "true")
    monkeypatch.setenv("PWD", "/home/me")

    def log_in(trainer):
        raise RuntimeError("open sesame is not true in /home/me")

    with pytest.raises(RuntimeError):
        dot_trainer(any_kit, On(after_train_iter=log_in), work_dir=tmp_path).fit(
            ones(1), max_epochs=1
        )
    recorded = json.loads((tmp_path / "errors.jsonl").read_text())
    assert recorded["message"].startswith("*** is not true in /home/me")


def test_what_is_masked_is_known():
    config = {
        "args": ["--lr", "0.001", "--hf_token", "first"],
        "credentials": {"id": ["second"], "renews": True},
        "text": "host=data password=third api_key=fourth",
        "password": 12345,
        "limit": float("nan"),
        "mask": "***",
    }
    assert secrets_of(config) == {"first", "second", "third", "fourth", "12345"}
    assert secrets_of(None) == set()


def test_two_settings_never_share_a_flat_name():
    assert flattened({"a": {"b": 1, "c": 2}, "a.b": 3, "d.e": 4}) == {
        "a.b": 1,
        "a.c": 2,
        "'a.b'": 3,
        "d.e": 4,
    }


def test_no_command_shows_what_format_2_has_stored(tmp_path, capsys):
    old = Path(__file__).parents[1] / "checkpoints/format_2_elsewhere/torch/mirror"
    for name in "ab":
        shutil.copytree(old, tmp_path / name / "checkpoints")
        (tmp_path / name / "metrics.jsonl").write_text('{"step": 1, "train/loss": 1}\n')
        (tmp_path / name / "run-config.json").write_text(json.dumps({"api_key": f"old-key-{name}"}))
    runs, page = [str(tmp_path / it) for it in "ab"], tmp_path / "report.html"
    commands = ["inspect", runs[0]], ["diff", *runs], ["report", *runs, "-o", str(page)]
    assert list(map(main, commands)) == [0, 0, 0]
    shown = capsys.readouterr().out + page.read_text()
    assert shown.count("api_key") == 2 and "old-key" not in shown
