import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import hookcore.hooks
from hookcore import HOOKS, ConfigError, Every, Hook, Priority, build_hooks
from hookcore._cli import main
from hookcore._config.documents import read_document
from hookcore._config.scalars import plain
from hookcore._config.templates import as_yaml
from hookcore.conformance.scenarios.hook_contract.pretrained import Digits

CLEAN = """\
hooks:
  - type: CheckpointHook
    every: 1000
    keep: 2
  - type: EarlyStopHook
    monitor: val/größe
    mode: min
    min_delta: 0.001
    restore_best: true
    name: "1e-3"
"""
ENTRIES = yaml.safe_load(CLEAN)["hooks"]
JSON = "// größe\n" + json.dumps(ENTRIES, indent=2, ensure_ascii=False)
TOML = "".join(
    "[[hooks]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in entry.items())
    for entry in ENTRIES
)


class Typed(Hook):
    """Takes one of everything.

    Args:
        label: A text.
        sizes: Several sizes,
            on two lines.
    """

    def __init__(
        self,
        label: str = "1e-3",
        sizes: Sequence[int] = (1, 2),
        folder: Path | None = None,
        side: Literal["left", "right"] = "left",
        scale=1,
        anything=None,
        function=print,
    ):
        vars(self).update({name: it for name, it in locals().items() if name != "self"})


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(HOOKS, "_registered", {})
    HOOKS.register()(Typed)


@pytest.fixture
def build(tmp_path):
    def build(content, name="hooks.yaml", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return build_hooks(tmp_path / name, **options)

    return build


SAVED = {
    "clean.yaml": CLEAN,
    "list.yml": yaml.safe_dump(ENTRIES),
    "CASE.YAML": CLEAN.replace("hooks", "HOOKS")
    .replace("type: Checkpoint", "Type: checkpoint_")
    .replace("min_delta", "Min-Delta")
    .replace("mode: min", "MODE: MIN")
    .replace("true", "YES"),
    "numbers.yaml": CLEAN.replace("0.001", "1e-3").replace("1000", "1_000").replace("2\n", "02\n"),
    "quoted.yaml": CLEAN.replace("0.001", "'1e-3'").replace("2\n", '"2"\n').replace("true", "'1'"),
    "unquoted.yaml": CLEAN.replace('"1e-3"', "1e-3"),
    "empty.yaml": f"---\n{CLEAN}    patience:\n  -\n  - {{}}\n  - null\n---\n",
    "merged.yaml": "base: &base {keep: 2, every: 5}\n" + CLEAN.replace("keep: 2", "<<: *base"),
    "clean.json": json.dumps({"hooks": ENTRIES}),
    "edited.json": f"// mine\n{json.dumps([*ENTRIES, None])[:-1]}, /* ] */ ]".encode("utf-16"),
    "urls.json": json.dumps({"see": "http://a/*b,]", "hooks": ENTRIES, "end": "*/"}),
    "spaced.yaml": f"note: 5\xa0km # a\xa0b\n{CLEAN}",
}
SAVED |= {
    f"{encoding}.{suffix}": text.replace("\n", "\r\n").encode(encoding)
    for suffix, text in {"yaml": CLEAN, "json": JSON, "toml": TOML}.items()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_build_the_same_hooks(build, name):
    saving, stopping = build(SAVED[name], name)
    assert (saving.every, saving.keep) == (Every(1000), 2)
    assert (stopping.monitor, stopping.mode, stopping.name) == ("val/größe", "min", "1e-3")
    assert (stopping.min_delta, stopping.patience, stopping.restore_best) == (0.001, 3, True)


def test_values_are_read_as_the_annotation_says(build):
    [hook] = build(
        "- {type: Typed, label: no, sizes: ['3', 1e3], folder: 007, side: RIGHT, scale: '0.5',"
        " anything: {a: 1e-3, b: '1e-3', c: [no]}, priority: '7', name: 010}"
    )
    assert (hook.label, hook.sizes, hook.folder) == ("no", [3, 1000], Path("007"))
    assert (hook.side, hook.scale, hook.priority, hook.name) == ("right", 0.5, 7, "010")
    assert hook.anything == {"a": 0.001, "b": "1e-3", "c": [False]}


def test_a_default_is_only_a_hint(build):
    hooks = build("- {type: Typed, scale: 1e3}\n- {type: Typed, scale: 2 epochs}")
    assert [repr(hook.scale) for hook in hooks] == ["1000", "'2 epochs'"]


def test_null_is_none_and_a_blank_is_the_default(build):
    hooks = build("".join(f"- type: CheckpointHook\n  keep: {it}\n" for it in ("null", "None", "")))
    assert [hook.keep for hook in hooks] == [None, None, 3]


def test_names_instances_and_objects_in_a_list():
    own, data = Hook(), object()
    entries = ["LogHook", own, {"type": "Typed", "anything": {"ref": "data"}}]
    logger, kept, typed = build_hooks(entries, objects={"data": data})
    assert (logger.every, kept, typed.anything) == (Every(50), own, data)


def test_schedules(build):
    stepped, constant = build(
        "- {type: LrHook, factor: {type: step, every: ['2', 4], gamma: 5e-1}, warmup: '3'}\n"
        "- {type: LrHook, factor: Constant, warmup: {type: Warmup, length: 2, by: EPOCH}}"
    )
    assert [stepped.factor(t) for t in (1, 2, 4)] == [1, 0.5, 0.25]
    assert (stepped.warmup.length, constant.factor(9), constant.warmup.by) == (3, 1, "epoch")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
REFUSED = [
    ("yaml", "- LogHook\n- type: ChekpointHook", r"entry 2 .*Did you mean 'CheckpointHook'"),
    ("yaml", "- {type: LogHook, evry: 1}", r"entry 1 \(LogHook\).*'evry'. Did you mean 'every'"),
    ("yaml", "- {type: LrHook, factor: cosin}", "factor: .*Did you mean 'cosine'"),
    ("yaml", "- {type: LrHook, scheduler: {ref: s}}", "no object 's'.*objects="),
    ("yaml", "- type: LoggerHook", "no hook 'LoggerHook'"),
    ("yaml", "- type: os.getcwd", "no hook 'os.getcwd'"),
    ("yaml", "- !!python/object/apply:os.getcwd []", "never runs code"),
    ("yaml", "- type: EarlyStopHook", "'monitor' is required"),
    ("yaml", "- {type: BackwardHook, accumulate: 0}", "at least 1"),
    ("yaml", "- {type: BackwardHook, accumulate: '1,000'}", "without commas"),
    ("yaml", "- {type: BackwardHook, skip_nonfinite: flase}", "true or false, not 'flase'"),
    ("yaml", "- {type: Typed, priority: soon}", "priority 'soon'"),
    ("yaml", "- {every: 1}", "needs the key 'type'"),
    ("yaml", "type: LogHook", "start each entry with a dash"),
    ("yaml", "hoks: []", "no key 'hooks'.*'hoks'"),
    ("yaml", "- LogHook\n---\n- LogHook", "several YAML documents"),
    ("yaml", "- type: LogHook\n\tevery: 1", "line 2.*not tabs"),
    ("yaml", "- {type: LogHook, name: größe}".encode("cp1252"), "Save the file as UTF-8"),
    ("yaml", "- type: LogHook\n  every: 1\n  every: 2", "line 3: The key 'every' is a duplicate"),
    ("yaml", "- {type: LogHook, every: 1, EVERY: 2}", "given twice"),
    ("json", '[{"type": "LogHook", "every": 1, "every": 2}]', "duplicate"),
    ("toml", "[[hooks]]\nevery = 1\nevery = 2", "duplicate"),
    ("json", '["größe",\n{"ß": }]', "line 2, column 7: Invalid value"),
    ("json", '[{"a": {"b": 1, "b": 1}}]', "'b' is a duplicate"),
    ("json", "[] /* open", "not valid JSON: line 1"),
    ("json", "[]\0[]", "Remove the NUL"),
    ("json", f"[{'1' * 500_000}]", "not valid JSON"),
    ("json", '{"a":' * 200_000, "32 levels"),
    ("json", JSON.encode("cp1252"), "Save the file as UTF-8"),
    ("toml", TOML.encode("utf-16")[:-1], "Save the file as UTF-8"),
    ("yaml", f"```yaml\n{CLEAN}```\n", "Remove the ``` lines"),
    ("json", f"```json\n{JSON}\n```\n", "Remove the ``` lines"),
    ("toml", f"```toml\n{TOML}```\n", "Remove the ``` lines"),
    ("yaml", "hooks:\n- type: LogHook\n\xa0\xa0every: 1", "line 3: .*no-break spaces"),
    ("yaml", "- {type: LogHook, name:\xa0a}", "line 1: .*no-break spaces"),
    ("yaml", CLEAN.replace(" ", "\xa0"), "no-break spaces"),
    ("json", JSON.replace(" ", "\xa0"), "no-break spaces"),
    ("toml", TOML.replace(" ", "\xa0"), "no-break spaces"),
    ("yaml", "#" * 2**20 + "\n", "over 1 MiB"),
    ("yaml", "[" * 500_000, "32 levels"),
    ("yaml", f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "32 levels"),
    ("json", "[" * 33 + "]" * 33, "32 levels"),
    ("json", "[" * 500_000, "32 levels"),
    ("toml", "a = " + "[" * 500_000, "32 levels"),
    ("toml", "a" + ".a" * 400_000 + " = 1", "32 levels"),
    ("yaml", BOMB, "aliases expand"),
    ("yaml", "&a [*a]", "no complete anchor"),
    ("json", " \n", "is empty"),
    ("py", "hooks = []", "must end in"),
]


@pytest.mark.parametrize(("suffix", "content", "cause"), REFUSED, ids=[it[2] for it in REFUSED])
def test_a_mistake_names_the_file_and_the_cause(build, suffix, content, cause):
    with pytest.raises(ConfigError, match=rf"mine\.{suffix}: .*{cause}"):
        build(content, f"mine.{suffix}")


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: Cannot read"):
        build_hooks(tmp_path / "gone.yaml")


def test_the_limits_themselves_are_allowed(build):
    assert build(f"hooks:\nother: {'[' * 31}{']' * 31}\n".ljust(2**20)) == []


def test_options_that_are_passed_on_to_a_base_class(build):
    @HOOKS.register()
    class Louder(hookcore.hooks.LogHook):
        def __init__(self, volume: int, **options):
            super().__init__(**options)

    assert build("- {type: Louder, volume: 1, Every: '7'}")[0].every == Every(7)
    with pytest.raises(ConfigError, match="Did you mean 'every'"):
        build("- {type: Louder, volume: 1, evry: 7}")


def test_a_name_is_taken_only_on_request():
    with pytest.raises(ConfigError, match="replace=True"):
        HOOKS.register("LogHook")(Typed)
    with pytest.raises(ConfigError, match="not a subclass"):
        HOOKS.register()(int)
    with pytest.raises(ConfigError, match=r"register\(\)"):
        HOOKS.register(Typed)
    HOOKS.register("LogHook", replace=True)(Typed)
    assert HOOKS.get("loghook") is Typed


def test_plugins_are_imported_only_when_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "bell_plugin.py").write_text(
        "import hookcore\nclass Bell(hookcore.Hook):\n    'Rings.'\n"
    )
    (info := tmp_path / "bell-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bell\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[hookcore.hooks]\nBell = bell_plugin:Bell\nBroken = bell_plugin:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "Bell" in HOOKS.names() and "bell_plugin" not in sys.modules
    assert build_hooks([{"type": "bell", "priority": "LOW"}])[0].name == "Bell"
    assert main(["hooks"]) == 0
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert listed["Bell"] == "Rings" and "Cannot load" in listed["Broken"]
    assert "CheckpointHook" in listed and "LoggerHook" not in listed


@pytest.mark.parametrize("name", sorted(set(hookcore.hooks.__all__) - {"LoggerHook"}))
def test_every_template_loads_back(build, capsys, name):
    assert main(["hooks", name]) == 0
    objects = {"data": [[1.0]], "metric": max, "tokenizer": Digits(), "trial": None}
    [hook] = build(capsys.readouterr().out, objects=objects)
    assert type(hook) is getattr(hookcore.hooks, name) and hook.priority == type(hook).priority


def test_a_template_has_the_descriptions_and_the_defaults(build):
    template = HOOKS.template("Typed")
    assert "# Several sizes, on two lines.\n  sizes: [1, 2]\n" in template
    assert vars(build(template)[0]) == vars(Typed(sizes=[1, 2]))


def test_the_command_names_the_nearest_hook(capsys):
    assert main(["hooks", "EvalHok"]) == 1
    assert "Did you mean 'EvalHook'" in capsys.readouterr().err


def test_the_registry_loads_no_parser():
    program = "import sys; from hookcore import HOOKS, build_hooks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    parsers = {"yaml", "rapidjson", "tomllib"}
    assert not {*parsers, "importlib.metadata", "hookcore.hooks"} & set(loaded)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("config")


TEXTS = st.text(st.characters(codec="utf-8")) | st.from_regex(
    r"[0-9._e+-]{1,5}|None|no", fullmatch=True
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS


@given(value=SCALARS | st.sampled_from(Priority) | st.lists(SCALARS, max_size=3))
def test_any_default_comes_back_from_its_template(scratch, value):
    (scratch / "value.yaml").write_text(f"key: {as_yaml(value)}\n", encoding="utf-8")
    assert plain(read_document(scratch / "value.yaml")) == {"key": value}


@given(value=st.lists(SCALARS | st.floats()))
def test_json_values_are_those_of_the_standard_library(scratch, value):
    (scratch / "value.json").write_text(json.dumps(value))
    assert repr(read_document(scratch / "value.json")) == repr(value)


WORDS = st.sampled_from(
    ["type", "every", "factor", "warmup", "length", "ref", "name", "mode", "cosine", "1e999", ""]
)
VALUES = st.recursive(
    SCALARS | WORDS, lambda it: st.lists(it) | st.dictionaries(WORDS, it), max_leaves=4
)


@given(
    kind=st.sampled_from(["LrHook", "CheckpointHook", "LogHook"]),
    options=st.dictionaries(WORDS, VALUES, max_size=2),
    suffix=st.sampled_from(["yaml", "json"]),
    cut=st.none() | st.integers(1, 60),
)
def test_any_file_builds_or_is_refused_by_name(scratch, kind, options, suffix, cut):
    path = scratch / f"any.{suffix}"
    path.write_text(json.dumps([options | {"type": kind}])[:cut])
    try:
        assert [type(hook).__name__ for hook in build_hooks(path)] == [kind]
    except ConfigError as error:
        assert str(error).startswith(f"{path}: ")
