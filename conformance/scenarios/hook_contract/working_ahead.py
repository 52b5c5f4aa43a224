"""`fuse` and `prefetch` change when work is done, and nothing else."""

from pathlib import Path

import numpy as np

from hookcore import NonFiniteError
from hookcore.conformance._expect import raises
from hookcore.conformance._fixtures import (
    dot_trainer,
    ones,
    rows,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario


@scenario
def a_fused_loss_that_is_not_finite_names_its_step(kit: Kit, folder: Path) -> None:
    with raises(NonFiniteError, "at step 6"):
        dot_trainer(kit, fuse=4).fit(ones(5) + rows(np.nan) + ones(5), max_epochs=1)
