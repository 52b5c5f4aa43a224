import base64
import io
import json
import math
import re
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hookcore import ProbeData
from hookcore._cli import main
from hookcore._report.runs import read_runs
from hookcore._report.series import Series
from hookcore.conformance._fixtures import On, dot_trainer, ones, rows
from hookcore.hooks import CheckpointHook, LogHook, ProbeDataHook, RollbackHook

MARKUP = '<img src=x onerror="a">$\\frac{$&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts = html, [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.extend(filter(None, [text.strip()]))

    def after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]

    def images(self):
        sources = [it["src"].partition(",")[2] for tag, it in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(it))) for it in sources]

    def left_out(self, words):
        [at] = [at for at, text in enumerate(self.texts) if words in text]
        return self.texts[at - 1]


@pytest.fixture
def report(tmp_path):
    def run(*arguments):
        assert main(["report", *map(str, arguments), "-o", str(tmp_path / "out" / "r.html")]) == 0
        return Page((tmp_path / "out" / "r.html").read_text(encoding="utf-8"))

    return run


def logged(folder, lines, end=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in lines) + end)
    return folder


def probed(folder, step, files):
    where = folder / "train_probe" / f"step-{step}"
    where.mkdir(parents=True)
    probe = {"values": [files], "files": [{"kind": "image", "path": it} for it in files]}
    (where / "meta.json").write_text(json.dumps({"step": step, "probes": {"seen": probe}}))
    return where


def test_a_real_run_with_a_resume_a_rollback_and_probes(any_kit, tmp_path, report):
    def offer(trainer):
        image = np.full((2, 3), trainer.step, np.uint8)
        trainer.probe(MARKUP, ProbeData(image, is_image=True, build_label=f"label {MARKUP}"))
        trainer.probe("note", f"text {MARKUP}")
        trainer.probe("kinds", ProbeData([MARKUP, "b", "b"], view_distribute=True))
        trainer.probe("raw", np.zeros(3))

    for limit in (4, 8):
        hooks = LogHook(1), CheckpointHook(2), RollbackHook(), ProbeDataHook(4, save_last=True)
        trainer = dot_trainer(
            any_kit, *hooks, On(after_train_iter=offer), work_dir=tmp_path / "run"
        )
        trainer.fit(ones(7) + rows(np.nan) + ones(2), max_iters=limit)
    page = report(tmp_path / "run")
    summary = ["run", "finished", "8", "1", "5", "at 4", "8 → 6"]  # saved at 0, 2, 4, 6 and 8
    assert page.after("Rollbacks", 7) == summary
    assert page.after("max", 4) == ["run", "-0.7", "-0.7", "0"]
    assert {"Learning rate", "Samples per second", f"label {MARKUP}", f"text {MARKUP}"} < {
        *page.texts
    }
    assert [it.getpixel((0, 0)) for it in page.images()] == [8, 4]
    assert page.after("kinds", 4) == ["b", "16", MARKUP, "8"]
    assert page.left_out("arrays") == "2"
    first_chart = page.html.partition("</svg>")[0]
    assert first_chart.count('<g class="run-0"') == 6  # curve, ticks, and two parts of each mark
    links = [
        value for _, it in page.tags for name, value in it.items() if name.endswith(("src", "href"))
    ]
    assert all(it.startswith(("data:", "#")) for it in links)
    assert str(tmp_path) not in page.html


def test_runs_are_overlaid_under_their_own_names(tmp_path, report):
    first = logged(tmp_path / "a&b" / "run", [{"step": 1, MARKUP: 2}, {"step": 2, MARKUP: None}])
    second = logged(tmp_path / "$c^$" / "run", [{"step": 5, MARKUP: 3.5}])
    page = report(first, second, first / "metrics.jsonl")
    assert page.after("max", 8) == ["a&b/run", "not finite", "2", "2", "$c^$/run", *["3.5"] * 3]
    assert page.texts.count(MARKUP) == page.html.count("<svg") == 1
    assert {it.get("class") for tag, it in page.tags if tag == "g"} == {None, "run-0", "run-1"}
    assert not page.images()


def test_a_live_run_and_a_damaged_line(tmp_path, report):
    lines = [{"step": 1, "a": 1e308}, "junk", {"step": 2, "a": -1e308, "b": "text"}]
    page = report(logged(tmp_path / "run", lines, end='{"step": 3, "a": 0.'))
    assert page.after("Rollbacks", 3) == ["run", "-", "2"]
    assert page.left_out("cannot be read") == "1"
    assert "Nothing has been logged yet." in report(logged(tmp_path / "new", [])).texts


def test_thinning_keeps_spikes_gaps_and_ends():
    values = np.random.default_rng(0).random(300_000)
    spikes = {7: 50.0, 123_457: -9.0, 123_458: 30.0, 299_000: 2.0}
    values[list(spikes)], values[123_459] = list(spikes.values()), np.inf
    series = Series()
    for steps in np.split(np.arange(len(values)), 15):
        series.extend(steps.tolist(), values[steps].tolist())
    kept = dict(zip(series.steps, series.values, strict=True))
    assert len(kept) < 1300 and list(kept) == sorted(kept)
    assert {step: kept[step] for step in spikes} == spikes
    assert np.isnan(kept[123_459]) and {0, 299_999} < kept.keys()
    steps, means = series.means()  # buckets are 512 wide
    assert (steps[1], means[1]) == pytest.approx((767.5, values[512:1024].mean()))


def test_a_long_log_is_read_in_parts(tmp_path, report):
    lines = ({"step": it, "a": 900 if it == 20_001 else 1} for it in range(1, 45_001))
    page = report(logged(tmp_path / "run", lines))
    assert page.after("max", 4) == ["run", "1", "1", "900"]
    assert "log scale" in page.texts and len(page.html) < 60_000
    assert read_runs([tmp_path / "run"])[0].series["a"].count == 45_000


_VALUES = st.none() | st.floats() | st.integers(-(10**20), 10**20) | st.sampled_from([True, "1"])
_ROWS = st.dictionaries(st.sampled_from(["a", "b", "é", 'q"', "_0"]), _VALUES, max_size=3)
_TORN = st.sampled_from(['{"step": 3, "a":', "2}", "", "[]", '{"step": -1}', '{"a": 1}'])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(_ROWS, min_size=1, max_size=3), st.lists(_ROWS | _TORN, max_size=4), st.booleans())
def test_any_log_gives_the_values_that_reading_line_by_line_does(usual, odd, is_crlf):
    written = [*usual * 20, *odd, *usual * 20]
    lines = [
        it if type(it) is str else json.dumps({"step": at, **it}) for at, it in enumerate(written)
    ]
    expected = {}
    for step, row in enumerate(written):
        for name, value in {} if type(row) is str else row.items():
            if type(value) not in (bool, str):
                is_finite = value is not None and math.isfinite(value)
                expected.setdefault(name, []).append((step, float(value) if is_finite else None))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("hookcore._folder.logs._BYTES_AT_ONCE", 200)
        text = "".join(f"{it}\n" for it in lines)
        Path(folder, "metrics.jsonl").write_text(text, newline="\r\n" if is_crlf else "\n")
        [run] = read_runs([Path(folder)])
    found = {
        name: [
            (at, None if math.isnan(x) else x) for at, x in zip(it.steps, it.values, strict=True)
        ]
        for name, it in run.series.items()
    }
    assert found == expected and run.last_step == len(written) - 1
    assert run.unreadable_lines == sum(type(it) is str and it != "" for it in odd)


def test_a_log_that_is_thinned_block_by_block_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr("hookcore._folder.logs._BYTES_AT_ONCE", 3000)
    values = np.random.default_rng(0).integers(10, 100, 4096)
    lines = [{"step": 10_000 + at, "a": int(it)} for at, it in enumerate(values)]  # 25 bytes each
    long = logged(tmp_path / "long", lines, '{"torn\n{"step": 14096, "b": 1}\n{"step": 14')
    short = logged(tmp_path / "short", lines[:3])
    one, none, other = read_runs([long, logged(tmp_path / "none", []), short])
    assert (none.last_step, none.unreadable_lines, none.series) == (0, 0, {})
    assert other.series["a"].values.tolist() == values[:3].tolist()
    assert (one.last_step, one.unreadable_lines, one.series["b"].count) == (14096, 1, 1)
    curve = one.series["a"]
    count, steps, kept = curve.count, curve.steps.tolist(), curve.values
    means = curve.means()[1].tolist()
    buckets = values.reshape(-1, 8)
    assert count == 4096 and steps == sorted(steps) and means == buckets.mean(1).tolist()
    for at, bucket in enumerate(buckets):
        own = [it for step, it in zip(steps, kept, strict=True) if (step - 10_000) // 8 == at]
        assert (min(own), max(own)) == (bucket.min(), bucket.max())


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_thinning_keeps_each_buckets_extremes(is_shuffled):
    draw = np.random.default_rng(1)
    steps = draw.permutation(9000) if is_shuffled else np.arange(9000)
    values = np.where(draw.random(9000) < 0.1, np.nan, draw.integers(0, 50, 9000))
    values[steps // 16 == 7] = np.nan
    series = Series()
    for part in np.split(np.arange(9000), 3):
        series.extend(steps[part], values[part])
    for bucket in range(9000 // 16):
        every, kept = values[steps // 16 == bucket], series.values[series.steps // 16 == bucket]
        assert np.isnan(every).any() == np.isnan(kept).any()
        for extreme in (np.fmin, np.fmax):
            np.testing.assert_equal(extreme.reduce(kept), extreme.reduce(every))


def test_a_long_curve_without_a_finite_value_is_thinned():
    series = Series()
    series.extend(np.arange(5000), np.full(5000, np.nan))
    assert np.isnan(series.values).all() and len(series.steps) < 600 and not len(series.means()[0])


def test_media_is_bounded_and_the_page_says_so(tmp_path, report):
    run = logged(tmp_path / "run", [])
    for step in range(1, 11):
        noise = np.random.default_rng(step).integers(0, 256, (100, 100, 3), np.uint8)
        noise[0, 0] = step
        Image.fromarray(noise).save(probed(run, step, ["a.bmp"]) / "a.bmp")
    page = report(run, "--media-mb", 0.1)  # each takes 40 kB as text
    assert [it.getpixel((0, 0))[0] for it in page.images()] == [10, 9]
    assert (page.left_out("steps beyond 8"), page.left_out("over the 0.1 MB")) == ("2", "6")


def test_large_images_shrink_and_files_from_elsewhere_stay_out(tmp_path, report):
    where = probed(tmp_path / "run", 1, ["big.bmp", "../../private.png", "missing.png"])
    Image.new("RGB", (1024, 256)).save(where / "big.bmp")
    Image.new("RGB", (1, 1)).save(tmp_path / "run" / "private.png")
    (probed(tmp_path / "run", 2, []) / "meta.json").write_text('{"step": 2, "pro')
    page = report(tmp_path / "run")
    assert [it.size for it in page.images()] == [(512, 128)]
    assert (page.left_out("videos that cannot"), page.left_out("meta.json")) == ("2", "1")


def test_mistakes_are_explained(tmp_path, capsys):
    run = logged(tmp_path / "runs" / "a", [])
    for arguments, pattern in [
        ([tmp_path / "nowhere"], "is not a folder"),
        ([tmp_path / "runs"], r"no metrics.jsonl. Did you mean .*runs.a\?"),
        ([run, "-o", tmp_path], "is a folder. Name a file"),
        ([run, "--media-mb", -1], "--media-mb must be"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert re.search(pattern, capsys.readouterr().err)


def test_it_needs_no_framework(tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, paddle=None, jax=None);"
        "from hookcore._cli import main; sys.exit(main(['report', '.']))"
    )
    logged(tmp_path, [{"step": 1, "a": 1}])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_configs_are_shown_with_their_differences(any_kit, report, tmp_path, capsys):
    for name, lr in (("a", 0.1), ("b", 0.2)):
        config = {"sgd": {"lr": lr}, MARKUP: MARKUP}
        dot_trainer(any_kit, work_dir=tmp_path / name, config=config).fit(ones(1), max_epochs=1)
    page = report(tmp_path / "a", tmp_path / "b")
    assert page.after("Differs", 7) == [
        "a",
        "b",
        "sgd.lr",
        "0.1",
        "0.2",
        "1 setting in common",
        MARKUP,
    ]
    assert "img" not in dict(page.tags)
    assert main(["inspect", str(tmp_path / "b")]) == 0
    assert ["sgd.lr", "0.2"] in map(str.split, capsys.readouterr().out.splitlines())


def test_partings_layers_and_system_use_have_their_sections(report, tmp_path):
    def lines(loss):
        stats = [{f"grad_norm/{MARKUP}": it, "grad_norm/b": 1.0} for it in (1.0, 100.0, None)]
        return [
            {"step": at, "train/loss": loss * (at > 1), "system/cpu": 5, **it}
            for at, it in enumerate(stats, 1)
        ]

    page = report(logged(tmp_path / "a", lines(1)), logged(tmp_path / "b", lines(2)))
    assert page.after("a and b", 1) == ["step 2: loss"]
    assert page.after("Gradient norm", 3) == ["a", MARKUP, "b"]
    darkest, lightest, red = [68, 1, 84, 255], [253, 231, 36, 255], [230, 40, 40, 255]
    assert np.array(page.images()[0]).tolist() == [[darkest, lightest, red], [darkest] * 3]
    assert page.after("System", 1) == ["cpu"]
