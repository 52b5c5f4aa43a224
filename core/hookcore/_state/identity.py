"""A run's id, and its identity: what the script has said that the experiment is."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from hookcore._contracts.config import Config
from hookcore._contracts.protocols import Engine
from hookcore._contracts.secrets import without_secrets
from hookcore._state.data import RunData
from hookcore._state.experiment import Differences, Experiment, compare, spot_check
from hookcore._state.layers import KIND, described
from hookcore._state.optimizers import Optimizers, saved_options

IDENTITY = "identity"


class Identity:
    def __init__(
        self,
        engine: Engine,
        data: RunData,
        optimizers: Optimizers,
        config: Config | None,
        seed: int | None,
    ) -> None:
        self._engine, self._data, self._optimizers = engine, data, optimizers
        self._config, self._seed = config, seed
        self.run_id: str | None = None
        self.loaded: list[Any] = []
        """A checksum for each call of `load_weights` before this trainer's first `fit`."""
        self.has_stated = self.was_earlier_call = False
        self._layers: dict[str, Any] = {}
        """As this trainer's first `fit` found them."""
        self._stated: Experiment = {}
        """By the script, for this call."""
        self._recorded: Experiment = {}
        """For checkpoints: the same, without what the run itself changes."""
        self._call, self._earlier_calls = "", list[str]()
        self._data_versions: dict[str, int] = {}
        self._max_val_batches: int | None = None
        self._options_left: dict[str, Any] | None = None

    # What the script says

    def state(self, limits: tuple[int | None, ...], *, is_saved: bool) -> None:
        """At the start of each `fit`, on all ranks. Data is read only if the run `is_saved`."""
        data, ranks = self._data, self._engine.data_ranks
        if not self.has_stated:
            self._layers, self.has_stated = described(self._engine.weights), True
        own = {
            "config": self._config,
            "seed": self._seed,
            "loaded": self.loaded,
            "layers": self._layers,
        }
        options = self._optimizers.script_options() if self._options_left is None else None
        self._stated = {
            **ranks.broadcast(own),
            "train data": self._facts_of(data.feed) if is_saved else None,
            "val data": {k: self._facts_of(it) for k, it in data.val_sets().items() if is_saved},
        }
        text = json.dumps([self._stated, options, limits], default=repr)
        self._call = hashlib.sha256(text.encode()).hexdigest()[:16]

    def _facts_of(self, source: Any) -> dict[str, Any] | None:
        if source is None:
            return None
        signature = source.signature()
        own = {"samples": signature.get("number of samples"), "spot check": spot_check(signature)}
        facts, each = zip(
            *self._engine.data_ranks.all_gather((own, source.checksums())), strict=True
        )
        is_shared = all(it == each[0] for it in each)
        return {**facts[0], "checksums": list(each[:1] if is_shared else each)}

    # Against a saved run

    def is_earlier_call(self, saved: Mapping[str, Any]) -> bool:
        """Whether the saved run has been through this very call, and has gone on in another."""
        return self._engine.data_ranks.broadcast(self._call in saved.get("earlier calls", ()))

    def differences(
        self, saved: Mapping[str, Any], parts: Mapping[str, Any], world_size: int
    ) -> Differences:
        left = self._options_left
        options = saved_options(parts) if left is None else {k: [it] for k, it in left.items()}
        found = compare(
            saved["experiment"],
            self._stated,
            options,
            self._optimizers.script_options(),
            same_world_size=world_size == self._engine.data_ranks.world_size,
        )
        return self._engine.data_ranks.broadcast(found)

    def begin_new_run(self) -> None:
        self.run_id = self._engine.data_ranks.broadcast(os.urandom(6).hex())
        self._recorded, self._earlier_calls, self._data_versions = self._stated, [], {}
        self._max_val_batches = self._data.max_val_batches

    def go_on(self, run_id: str | None, saved: Mapping[str, Any], found: Differences) -> list[str]:
        """From a saved run, with what the script now says, and without `run_id` as a new run.

        Return what else makes earlier scores stale.
        """
        self.begin_new_run()
        self.run_id = run_id or self.run_id
        calls = [*saved.get("earlier calls", ()), saved.get("call")]
        self._earlier_calls = [it for it in dict.fromkeys(calls) if it not in (None, self._call)]
        limit, before = self._data.max_val_batches, saved.get("max val batches", ...)
        is_cut_anew = before not in (..., limit)
        self._data_versions = dict(saved.get("data versions", {}))
        for name in self._data.val_sets() if is_cut_anew else found.of_validation:
            self._data_versions[name] = self._data_versions.get(name, 0) + 1
        self._recorded = _renewed(saved["experiment"], self._stated)
        return [
            f"max_batches was {before} and is {limit}, so scores no longer compare"
        ] * is_cut_anew

    def data_version(self, metric: str) -> int:
        """How often the validation data behind `metric` has been exchanged."""
        name = metric.partition("/")[0]
        if name == "train" or name in self._data.val_sets():
            return self._data_versions.get(name, 0)
        return sum(self._data_versions.values())

    # What the run itself changes

    def leave_out_changes(self) -> None:
        """Such as a cache that a dataset fills, or a rate of dropout that a hook anneals. A script
        that starts again in the same process would meet the changed ones. All ranks call it."""
        if not self._recorded:
            return
        recorded, stated, data = self._recorded, self._stated, self._data
        now = self._engine.data_ranks.broadcast(described(self._engine.weights))
        layers = dict(recorded["layers"])
        for name in stated["layers"] | now:
            first, last = stated["layers"].get(name, {}), now.get(name, {})
            if first.get(KIND) != last.get(KIND):
                layers[name] = None
            elif layers.get(name):
                layers[name] = {
                    k: it for k, it in layers[name].items() if first.get(k) == last.get(k)
                }
        self._recorded = {
            **recorded,
            "layers": layers,
            "train data": self._unchanged(recorded["train data"], stated["train data"], data.feed),
            "val data": {
                name: self._unchanged(it, stated["val data"].get(name), data.val_sets().get(name))
                for name, it in recorded["val data"].items()
            },
        }

    def _unchanged(self, recorded: Any, stated: Any, source: Any) -> Any:
        if not (recorded and stated and (now := self._facts_of(source))):
            return recorded
        ranks = max(len(it["checksums"]) for it in (stated, now))
        first, last = (it["checksums"] * (ranks // len(it["checksums"])) for it in (stated, now))
        changed = {
            k for a, b in zip(first, last, strict=True) for k in a | b if a.get(k) != b.get(k)
        }
        return {
            **recorded,
            "samples": recorded["samples"] if stated["samples"] == now["samples"] else None,
            "checksums": [it | dict.fromkeys(sorted(changed)) for it in recorded["checksums"]],
        }

    def end_call(self) -> None:
        self._options_left = self._optimizers.script_options()

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.run_id,
            "experiment": self._recorded,
            "call": self._call,
            "earlier calls": self._earlier_calls,
            "data versions": self._data_versions,
            "max val batches": self._max_val_batches,
        }


def _renewed(recorded: Experiment, stated: Experiment) -> Experiment:
    """`stated`, with what it is silent about, and still without what the run has changed."""
    layers = dict(stated["layers"])
    for name, before in recorded.get("layers", {}).items():
        if before is None:
            layers[name] = None
        elif name in layers and before[KIND] == layers[name][KIND]:
            layers[name] = {key: it for key, it in layers[name].items() if key in before}
    sets = {k: it for k, it in recorded.get("val data", {}).items() if it and "checksums" in it}
    config = recorded.get("config") if stated["config"] is None else stated["config"]
    return {
        **stated,
        "config": without_secrets(config),
        "loaded": stated["loaded"] or recorded.get("loaded", []),
        "layers": layers,
        "train data": _renewed_data(recorded.get("train data"), stated["train data"]),
        "val data": sets
        | {k: _renewed_data(sets.get(k), it) for k, it in stated["val data"].items()},
    }


def _renewed_data(recorded: Any, stated: Any) -> Any:
    if not (stated and recorded and "checksums" in recorded):
        return stated
    changed = sorted({k for it in recorded["checksums"] for k, own in it.items() if own is None})
    return {
        **stated,
        "samples": recorded["samples"] and stated["samples"],
        "checksums": [it | dict.fromkeys(changed) for it in stated["checksums"]],
    }
