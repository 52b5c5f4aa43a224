"""A dry run, a range test and a replay leave no trace."""

from pathlib import Path

from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    pair_trainer,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario


@scenario
def the_summary_counts_each_layers_parameters(kit: Kit, folder: Path) -> None:
    (trainer := pair_trainer(kit)).set_trainable("b", False)
    table = [it.split() for it in trainer.summary().splitlines()[1:4]]
    equal(table, [["a", "1", "0"], ["b", "0", "1"], ["total", "1", "1"]])
