"""Which checkpoints are kept and chosen, what a write may not do, and weights alone."""

import math
import shutil
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from hookcore import NonFiniteError
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import dot_trainer, ones, rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import ModelEmaHook, SafetensorsHook


@scenario
def safetensors_hook_writes_weights_alone(kit: Kit, folder: Path) -> None:
    def found() -> dict[str, Any]:
        return {it.name: load_file(it)["w"][0] for it in (folder / "safetensors").iterdir()}

    average = SafetensorsHook(None, ema=True, prefix="ema", name="average")
    hooks = (SafetensorsHook(1, keep=2), ModelEmaHook(0.5), average)
    dot_trainer(kit, *hooks, work_dir=folder).fit(ones(9), max_iters=3)
    wanted = {"step-2.safetensors": -0.2, "step-3.safetensors": -0.3, "ema-3.safetensors": -0.2125}
    close(found(), wanted, "the files")

    for name, batches in {"loss": rows(1e-30, math.nan), "weights": rows(1e-30, 3e38)}.items():
        shutil.rmtree(folder)
        trainer = dot_trainer(kit, SafetensorsHook(1, keep=1), lr=10.0, work_dir=folder)
        with raises(NonFiniteError, "step 2"):
            trainer.fit(batches, max_epochs=1)
        equal(list(found()), ["step-1.safetensors"], f"the files after bad {name}")
