"""The position in the data comes back, with the loaders that people have."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._replay import check_data_resumes
from hookcore.conformance._scenario import scenario


def ids_of(count: int) -> Any:
    return np.arange(count, dtype=np.float32)[:, None]


@scenario
def array_loader(kit: Kit, folder: Path) -> None:
    seen = check_data_resumes(kit, folder, lambda: ArrayLoader(ids_of(5), 2, shuffle=True, seed=3))
    orders = [np.random.RandomState([3, 0, epoch]).permutation(5).tolist() for epoch in range(2)]
    equal(seen, orders[0] + orders[1], "the samples, which are the same on every backend")


@scenario
def a_list(kit: Kit, folder: Path) -> None:
    equal(check_data_resumes(kit, folder, lambda: rows(1, 2, 3)), [1, 2, 3] * 2)
