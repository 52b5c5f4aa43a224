"""What a script says that its experiment is, and the one comparison of two such statements."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hookcore._contracts.config import changes
from hookcore._contracts.errors import abridge
from hookcore._state.layers import KIND

Experiment = dict[str, Any]
"""Plain data under "config", "seed", "loaded", "layers", "train data" and "val data" (by set).

Each set of data has its number of "samples", and a list of "checksums": one dict that all ranks
share, or one for each. What one of two experiments does not state is not compared.
"""

_MOST_NAMED = 8


class Differences(NamedTuple):
    of_training: list[str]
    of_validation: dict[str, str]
    """By the name of the set."""
    of_options: list[str]
    """Of the optimizers and their schedulers."""

    def listed(self) -> list[str]:
        return [*self.of_training, *self.of_validation.values()]


def compare(
    saved: Experiment,
    now: Experiment,
    saved_options: Mapping[str, list[Any]],
    options: Mapping[str, Any],
    *,
    same_world_size: bool,
) -> Differences:
    """`saved_options` has, for each option, its first value and any that training has given it."""
    found = []
    if None not in (saved.get("config"), now["config"]) and (
        keys := changes(saved["config"], now["config"])
    ):
        found.append(f"in the config, {abridge(keys, _MOST_NAMED)}")
    if "seed" in saved and saved["seed"] != now["seed"]:
        found.append(f"the seed was {saved['seed']} and is {now['seed']}")
    if "loaded" in saved and now["loaded"] and saved["loaded"] != now["loaded"]:
        found.append("load_weights has loaded other weights than those that the run began with")
    if layers := _of_layers(saved.get("layers", {}), now["layers"]):
        found.append(f"in the model, {abridge(layers, _MOST_NAMED)}")
    if how := _of_data(saved.get("train data"), now["train data"], same_world_size):
        found.append(f"the training data is other data ({how})")
    validation = {
        name: f"the validation data {name!r} is other data ({how})"
        for name, own in now["val data"].items()
        if (how := _of_data(saved.get("val data", {}).get(name), own, same_world_size))
    }
    changed = [
        f"{name} was {before[0]} and is {value}"
        for name, value in options.items()
        if (before := saved_options.get(name))
        if not any(it == value or repr(it) == repr(value) for it in before)  # as text, for NaN
    ]
    return Differences(found, validation, changed)


def _of_layers(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A saved layer is None if the run itself has added, removed or replaced it."""
    found = []
    for name in {**saved, **now} if saved else ():
        before, own, where = (
            saved.get(name, {}),
            now.get(name, {}),
            f"layer {name}" if name else "the root",
        )
        if before is None:
            continue
        if before.get(KIND) != own.get(KIND):
            found.append(
                f"{where} was {before.get(KIND, 'absent')} and is {own.get(KIND, 'absent')}"
            )
            continue
        found += [
            f"{where} ({own[KIND]}) had {key}={before[key]} and has {key}={own[key]}"
            for key in before.keys() & own.keys()
            if before[key] != own[key]
        ]
    return found


def _of_data(saved: Any, now: Any, same_world_size: bool) -> str | None:
    if not (saved and now):
        return None
    counts = saved["samples"], now["samples"]
    if same_world_size and None not in counts and counts[0] != counts[1]:
        return f"it had {counts[0]} samples and has {counts[1]}"
    if "checksums" not in saved:  # formats 1 and 2
        checks = saved["spot check"], now["spot check"]
        is_comparable = same_world_size and None not in checks
        return "some samples differ" if is_comparable and checks[0] != checks[1] else None
    if len(saved["checksums"]) != len(now["checksums"]):  # the script divides it among the ranks
        return None
    for before, own in zip(saved["checksums"], now["checksums"], strict=True):
        common = [name for name in before.keys() & own.keys() if before[name] is not None]
        if differing := [name for name in common if before[name] != own[name]]:
            return f"see {abridge(differing)}"
        is_of_another_kind = before and own and before.keys().isdisjoint(own)
        if is_of_another_kind and {*before.values()}.isdisjoint([None, *own.values()]):
            return "it holds none of the same arrays"
    return None


def before_format_3(manifest: Mapping[str, Any], parts: Mapping[str, Any]) -> Experiment:
    """As much as an earlier checkpoint has recorded."""
    signature = (parts.get("train data") or {}).get("signature", {})
    train = {"samples": signature.get("number of samples"), "spot check": spot_check(signature)}
    sets = {
        name: {"samples": None, "spot check": it and it[1]}
        for name, it in parts.get("val checksums", {}).items()
    }
    return {"config": manifest.get("config"), "train data": train, "val data": sets}


def spot_check(signature: Mapping[str, Any]) -> int | None:
    return next((it for name, it in signature.items() if name.startswith("checksum")), None)
