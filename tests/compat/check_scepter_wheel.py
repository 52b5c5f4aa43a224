"""Load the hooks of every YAML file in a scepter wheel, and train with them.

    pip download --no-deps scepter==1.4.1
    python tests/compat/check_scepter_wheel.py scepter-1.4.1-py3-none-any.whl [BACKEND]

Each run is 100 updates long, so that the usual intervals come round.
"""

import logging
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np

from hookcore import HookcoreWarning
from hookcore.compat.scepter import load_hooks
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal, expect
from hookcore.conformance._fixtures import On, dot_trainer, ones, w_of
from hookcore.hooks import ProbeDataHook, TensorboardLogHook

STEPS = 100


def train_with(config, kit, work_dir):
    hooks = load_hooks(config)
    probing = On(after_val_iter=lambda trainer: trainer.probe("sample", np.arange(3)))
    trainer = dot_trainer(kit, *hooks, probing, lr=0.01, work_dir=work_dir)
    trainer.fit(ones(STEPS // 2), ones(1), max_iters=STEPS)
    close(w_of(trainer), -0.01 * STEPS, "w", tolerance=1e-5)
    equal(trainer.checkpoint_steps()[-1], STEPS, "the last checkpoint")
    for hook in hooks:
        if isinstance(hook, ProbeDataHook) and "val" in hook.modes:
            expect((work_dir / f"val_probe/step-{STEPS}/meta.json").is_file(), "No probe.")
        if isinstance(hook, TensorboardLogHook):
            expect(any((work_dir / "tensorboard").iterdir()), "No event file.")


def main(wheel, backend="torch"):
    kit = load_kit(backend)
    logging.getLogger("hookcore").setLevel(logging.ERROR)
    warnings.simplefilter("error", HookcoreWarning)
    with zipfile.ZipFile(wheel) as archive:
        texts = {it: archive.read(it) for it in archive.namelist() if it.endswith(".yaml")}
    configs = {name: text for name, text in texts.items() if b"_HOOKS:" in text}
    passed = 0
    for name, text in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.yaml")
            config.write_bytes(text)
            try:
                train_with(config, kit, Path(folder, "run"))
                passed += 1
            except Exception:
                print(f"{name}:\n{traceback.format_exc()}")
    print(f"{passed} of {len(configs)} files with hooks load and train on {backend}.")
    return 0 if configs and passed == len(configs) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
