"""The stock hooks of the three systems' releases, with nothing changed but their import lines."""

import ast
import importlib
import subprocess
import sys
import types
import zipfile
from pathlib import Path

RELEASES = {
    "cpu": "core_pytorch_utils==1.0.4",
    "modelscope": "modelscope==1.40.3",
    "scepter": "scepter==1.4.1",
}
# Each file comes after those that it imports from.
FILES = {
    "cpu": "cpu/hooks: checkpoint_hook distributed_hook eval_hook logger_hook lr_update_hook "
    "../lr_scheduler",
    "modelscope": "modelscope/trainers/hooks: checkpoint/checkpoint_processor "
    "checkpoint/load_checkpoint_hook evaluation_hook checkpoint/checkpoint_hook early_stop_hook "
    "iter_timer_hook lr_scheduler_hook optimizer/base logger/base logger/text_logger_hook "
    "logger/tensorboard_hook",
    "scepter": "scepter/modules/solver/hooks: backward checkpoint data_probe ema log lr "
    "safetensors sampler val_loss",
}


def wheel_of(system, folder):
    pattern = RELEASES[system].replace("==", "-") + "-*.whl"
    if not any(folder.glob(pattern)):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
        ]
        subprocess.run([*pip, "--dest", folder, *RELEASES.values()], check=True, timeout=240)
    return next(folder.glob(pattern))


def with_new_imports(source, system, siblings, home):
    """What the system's own packages gave now comes from `home` if it is one of `siblings`, and
    else from the dialect."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (
            node.level or node.module.partition(".")[0] in (system, "swift")
        ):
            modules = {it.name: f"hookcore.compat.{system}" for it in node.names}
            modules |= dict.fromkeys(modules.keys() & siblings, home)
            new = "; ".join(f"from {module} import {name}" for name, module in modules.items())
            blank = [""] * (node.end_lineno - node.lineno)
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + new, *blank]
    return "\n".join(lines)


def stock_classes(system, folder):
    """A module with the classes of all the files, and the hooks' registry as they leave it."""
    root, names = FILES[system].split(": ")
    home = sys.modules[f"stock_{system}"] = types.ModuleType(f"stock_{system}")
    dialect = importlib.import_module(f"hookcore.compat.{system}")
    registry = getattr(dialect, "HOOKS", types.SimpleNamespace(classes={}))
    before, registry.classes = registry.classes, {}
    with zipfile.ZipFile(wheel_of(system, Path(folder))) as wheel:
        for name in names.split():
            path = f"{root}/{name}.py".replace("hooks/../", "")
            source = with_new_imports(wheel.read(path).decode(), system, vars(home), home.__name__)
            own = {"__name__": home.__name__}
            exec(compile(source, path, "exec"), own)
            made = {key: it for key, it in own.items() if isinstance(it, type)}
            vars(home).update({k: it for k, it in made.items() if it.__module__ == home.__name__})
    home.registered, registry.classes = registry.classes, before
    return home
