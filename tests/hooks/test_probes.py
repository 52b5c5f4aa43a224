import json
import os
import sys
from html.parser import HTMLParser
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image

from hookcore import ConfigError, HookcoreWarning, ProbeData
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import Crash, On, Stream, at_step, crash, dot_trainer, ones
from hookcore.hooks import CheckpointHook, ProbeDataHook

RED = np.tile(np.array([255, 0, 0], np.uint8), (6, 5, 1))


def probes_in(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / "meta.json").read_text(), parse_constant=refuse)["probes"]


def values_in(folder):
    return {name: it["values"][0] for name, it in probes_in(folder).items()}


@pytest.fixture
def write(any_kit, tmp_path):
    """Offers values in an evaluation, and returns the folder that is written."""

    def write(values, **options):
        offer = On(after_val_iter=lambda it: [it.probe(*pair) for pair in values.items()])
        dot_trainer(any_kit, offer, ProbeDataHook(**options), work_dir=tmp_path).evaluate(ones(1))
        return tmp_path / "val_probe" / "step-0"

    return write


def test_plain_values_are_inline_and_valid_json(write):
    value = {1: (np.float32(0.5), np.int8(3)), "odd": [np.nan, -np.inf, None, True, "\ud800"]}
    folder = write({"a": value, "words": np.array([["x", "y"]]), "empty": []})
    assert values_in(folder) == {
        "a": {"1": [0.5, 3], "odd": ["nan", "-inf", None, True, "\ud800"]},
        "words": [["x", "y"]],
        "empty": [],
    }


def test_names_stay_in_their_folder_and_apart(write, tmp_path):
    names = ["a/b", "a_b", "A_b", "a\\b", "../../up", ".", "..", "meta.json", "nul", "a\0", "a\n"]
    names += ["é", "e\u0301", "x" * 5000, "x" * 5001, str(tmp_path / "absolute")]
    folder = write({name: np.array([at]) for at, name in enumerate(names)})
    paths = values_in(folder)
    assert [np.load(folder / paths[name]).item() for name in names] == list(range(len(names)))
    assert len({path.lower() for path in paths.values()}) == len(names)
    assert {path.parent.parent for path in tmp_path.rglob("*.npy")} == {folder}


@pytest.mark.parametrize(
    ("shape", "options", "written"),
    [
        ((6, 5), {}, [[6, 5, 1]]),
        ((6, 5, 4), {}, [[6, 5, 4]]),
        ((2, 6, 5), {}, [[6, 5, 1]] * 2),
        ((2, 6, 5, 3), {}, [[6, 5, 3]] * 2),
        ((0, 6, 5, 3), {}, []),
        ((3, 6, 5), {"channels_first": True}, [[6, 5, 3]]),
        ((2, 1, 6, 5), {"channels_first": True}, [[6, 5, 1]] * 2),
    ],
)
def test_image_layouts(write, shape, options, written):
    folder = write({"x": ProbeData(np.zeros(shape), is_image=True, **options)})
    files = probes_in(folder)["x"]["files"]
    assert [it["shape"] for it in files] == written
    assert all(imageio.imread(folder / it["path"]).shape[:2] == (6, 5) for it in files)


@pytest.mark.parametrize(
    ("row", "value_range", "levels"),
    [
        ([-1.0, 0.2, np.inf, np.nan], None, [0, 51, 255, 0]),
        ([-1.0, -0.6, 1.0], (-1, 1), [0, 51, 255]),
        ([-5, 7, 300], None, [0, 7, 255]),
        ([False, True], None, [0, 255]),
    ],
)
def test_pixel_values(write, row, value_range, levels):
    folder = write({"x": ProbeData(np.array([row]), is_image=True, value_range=value_range)})
    assert imageio.imread(folder / values_in(folder)["x"]).tolist() == [levels]


@pytest.mark.parametrize("extension", ["png", "jpg", "webp", "gif", "bmp"])
def test_image_formats(write, extension):
    folder = write({"x": Image.fromarray(RED).convert("RGBA")}, image_format=extension)
    with Image.open(folder / f"x/rank0-0.{extension}") as image:
        assert image.format == extension.upper().replace("JPG", "JPEG")
        np.testing.assert_allclose(image.convert("RGB"), RED, atol=4)


@pytest.mark.parametrize("extension", ["mp4", "webm", "gif"])
def test_video_formats(write, extension):
    clip = np.stack([np.roll(RED, shift, -1) for shift in range(3)])
    value = ProbeData([clip, clip[:1]], is_video=True, fps=5)
    folder = write({"x": value}, video_format=extension)
    assert values_in(folder)["x"] == [f"x/rank0-0.{extension}", "x/rank0-1.png"]
    with imageio.get_reader(folder / f"x/rank0-0.{extension}") as reader:
        about = reader.get_meta_data()
        assert [frame[2, 2, :3].argmax() for frame in reader] == [0, 1, 2]
    assert about["duration"] == 200 if extension == "gif" else about["fps"] == 5


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_gallery_has_a_row_for_each_item_and_labels_stay_text(write):
    name, label = "</title><b>", '"><b onload="x">&amp; 猫'
    data, labels = {"one": RED, "two": np.stack([RED, RED])}, {"one": label, "two": ["l", "r"]}
    folder = write({name: ProbeData(data, is_image=True, build_html=True, build_label=labels)})
    path = folder / probes_in(folder)[name]["html"]
    page = Page(path)
    tags = [tag for tag, _ in page.tags]
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert tags.count("tr") == 2 and "b" not in tags
    assert [it["alt"] for it in images] == [label, "l", "r"]
    assert {name, label, "l", "r"} <= set(page.texts)
    assert all((path.parent / it["src"]).is_file() for it in images)


def test_an_evaluation_counts_its_own_batches(any_kit, tmp_path):
    value = ProbeData({"pet": ["cat", "dog", "cat"], "age": 2}, view_distribute=True)
    offer = On(after_val_iter=lambda trainer: trainer.probe("n", value))
    trainer = dot_trainer(any_kit, offer, ProbeDataHook(), work_dir=tmp_path)
    trainer.fit(ones(1), ones(2), max_epochs=2)
    counts = probes_in(tmp_path / "val_probe/step-2")["n"]["counts"]
    assert list(counts.items()) == [("pet_cat", 4), ("age_2", 2), ("pet_dog", 2)]


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "holds a object"),
        (circular(), "contains itself"),
        ({1: 0, "1": 0}, "same as text"),
        (ProbeData(np.zeros((2, 3, 8, 8)), is_image=True), "channels_first=True"),
        (ProbeData(np.zeros(8), is_video=True), "FHWC"),
        (ProbeData(np.zeros((0, 8)), is_image=True), "no pixels"),
        (ProbeData([RED], is_image=True, build_label=["a", "b"]), "2 labels for 1"),
        (ProbeData({"a": RED}, is_image=True, build_label={}), "no label for the key 'a'"),
    ],
)
def test_bad_values_name_the_probe(write, value, message):
    with pytest.raises(ConfigError, match=f"probe 'x'.*{message}"):
        write({"x": value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "../up"}, "plain file name"),
        ({"image_format": "tga"}, "'png'"),
        ({"modes": ["eval"]}, "'val'"),
        ({"outputs": "image"}, "True, False or"),
        ({"outputs": {"x": "picture"}}, "'image'"),
        ({"outputs": {"x": {"is_imgae": True}}}, "Did you mean 'is_image'"),
        ({"outputs": {"x": {"value_range": (1, 0)}}}, "above 1"),
        ({"outputs": {"x": {"is_image": True, "is_video": True}}}, "only one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        ProbeDataHook(**options)


def test_a_missing_library_names_the_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert values_in(write({"x": RED})) == {"x": "x/rank0-0.npy"}
    with pytest.raises(ModuleNotFoundError, match="'probes' extra"):
        write({"x": ProbeData(RED, is_image=True)})


def test_probe_data_cannot_vanish_in_jit():
    def loss_fn(model, batch):
        return {"loss": model(batch).mean(), "x": ProbeData(batch, is_image=True)}

    with pytest.raises(ConfigError, match="outputs="):
        dot_trainer(load_kit("jax"), loss_fn=loss_fn).fit(ones(1), max_epochs=1)


def test_mistakes_in_setting_up(any_kit, tmp_path):
    with pytest.raises(ConfigError, match="nowhere to write"):
        dot_trainer(any_kit, ProbeDataHook(every=1)).fit(ones(1), ones(1), max_epochs=1)
    with pytest.warns(HookcoreWarning, match="no output named 'los'.*'loss'"):
        hook = ProbeDataHook(every=1, outputs={"los": "array"})
        dot_trainer(any_kit, hook, work_dir=tmp_path).fit(ones(1), max_epochs=1)
    with pytest.raises(ConfigError, match="same folders"):
        dot_trainer(any_kit, ProbeDataHook(), ProbeDataHook(name="b"), work_dir=tmp_path)


def stamps(*stages):
    return On(None, **{it: lambda trainer, at=it: trainer.probe(at, trainer.step) for it in stages})


@pytest.mark.parametrize("every", [3, "1 epoch"])
def test_the_epochs_end_joins_its_last_iteration_also_over_a_resume(any_kit, tmp_path, every):
    def run(*more):
        offer = stamps("before_train_iter", "after_train_epoch")
        hooks = *more, offer, ProbeDataHook(every), CheckpointHook(3, background=False)
        dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(Stream(ones(3)), max_epochs=2)

    with pytest.raises(Crash):
        run(at_step(3, crash, "after_train_epoch"))
    run()
    assert {it.name: values_in(it) for it in (tmp_path / "train_probe").iterdir()} == {
        f"step-{at}": {"before_train_iter": at - 1, "after_train_epoch": at} for at in (3, 6)
    }


def test_an_interval_of_time_takes_the_next_iteration(any_kit, tmp_path):
    def skip_an_hour(trainer):
        trainer.clock.origin -= 3600

    hooks = at_step(1, skip_an_hour), stamps("before_train_iter"), ProbeDataHook("1 hour")
    dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(5), max_epochs=1)
    [folder] = (tmp_path / "train_probe").iterdir()
    assert (folder.name, values_in(folder)) == ("step-3", {"before_train_iter": 2})


def test_probes_are_cleared_and_a_nested_pass_keeps_its_own(any_kit, tmp_path):
    once = at_step(1, lambda trainer: (trainer.probe("once", 1), trainer.predict(ones(1))))
    hooks = once, stamps("before_train_iter", "before_predict_epoch"), ProbeDataHook(every=1)
    dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(2), max_epochs=1)
    assert values_in(tmp_path / "train_probe/step-1") == {"before_train_iter": 0, "once": 1}
    assert values_in(tmp_path / "train_probe/step-2") == {"before_train_iter": 1}
    assert values_in(tmp_path / "predict_probe/step-1") == {"before_predict_epoch": 1}


@pytest.mark.parametrize("has_links", [True, False])
def test_a_resume_removes_later_steps(any_kit, tmp_path, monkeypatch, has_links):
    def refuse(*args, **options):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse)

    def run(limit, *more):
        hooks = stamps("after_train_iter"), ProbeDataHook(1, save_last=True), CheckpointHook(2)
        dot_trainer(any_kit, *hooks, *more, work_dir=tmp_path).fit(ones(9), max_iters=limit)

    with pytest.raises(Crash):
        run(9, at_step(3, crash, "before_train_iter"))
    run(2)
    assert sorted(os.listdir(tmp_path / "train_probe")) == ["step-1", "step-2", "step-last"]
    assert values_in(tmp_path / "train_probe/step-last") == {"after_train_iter": 2}


def test_a_predictions_results_are_written_only_if_named(any_kit, tmp_path):
    def predict(hook):
        trainer = dot_trainer(any_kit, hook, w=[2.0], work_dir=tmp_path)
        trainer.predict(ones(1), lambda model, batch: {"y": model(batch), "x": batch})

    predict(ProbeDataHook())
    assert not (tmp_path / "predict_probe").exists()
    predict(ProbeDataHook(outputs={"y": "array"}))
    folder = tmp_path / "predict_probe/step-0"
    assert {name: np.load(folder / it).item() for name, it in values_in(folder).items()} == {"y": 2}
