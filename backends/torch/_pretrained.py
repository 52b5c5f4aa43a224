"""Weights as transformers and peft store them, under the names that their live models have."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from hookcore import CheckpointError

_PEFT_PREFIX = "base_model.model."
_SCALING = ("peft_type", "lora_alpha", "use_rslora", "alpha_pattern")
"""An adapter's settings that change its effect, and not its shapes."""


def renamed(
    model: Any,
    own: Mapping[str, Any],
    weights: dict[str, Any],
    folder_name: str,
    config: Mapping[str, Any],
) -> tuple[dict[str, Any], Collection[str]]:
    """See `Weights.renamed`. `own` are the model's tensors."""
    if "peft" in sys.modules and isinstance(getattr(model, "peft_config", None), dict):
        adapter = folder_name if folder_name in model.peft_config else _active_adapter(model)
        places = _adapter_places(model, own, adapter)
        if not places.keys().isdisjoint(weights.keys() - own.keys()):
            _check_settings(model.peft_config[adapter], config)
            found = {places.get(name, name): it for name, it in weights.items()}
            return found, {*places.values(), *(found.keys() & own.keys())}
        return _into_the_base(own, weights), own.keys()
    if any(name.startswith(_PEFT_PREFIX) for name in weights) and config:
        raise CheckpointError(
            "holds a peft adapter, and the model has none. Call peft.get_peft_model first."
        )
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(model, kind) and not weights.keys() <= own.keys():
        return _as_transformers_loads(model, weights), own.keys()
    return weights, own.keys()


def _active_adapter(model: Any) -> str:
    active = model.active_adapters
    return str((active() if callable(active) else active)[0])


def _adapter_places(model: Any, own: Mapping[str, Any], adapter: str) -> dict[str, str]:
    """For each name in the adapter's file, the model's."""
    from peft import get_peft_model_state_dict

    names = {id(it): name for name, it in own.items()}
    stored = get_peft_model_state_dict(model, dict(own), adapter, save_embedding_layers=False)
    places = {name: names[id(it)] for name, it in stored.items() if id(it) in names}
    encoder = [name for name in own if name.startswith(f"prompt_encoder.{adapter}.")]
    if "prompt_embeddings" in stored and len(encoder) == 1:
        places["prompt_embeddings"] = encoder[0]
    if not any(name.startswith("base_model.") for name in own):  # transformers' `add_adapter`
        places |= {_PEFT_PREFIX + name: it for name, it in places.items()}
    return places


def _check_settings(own: Any, saved: Mapping[str, Any]) -> None:
    for name in _SCALING:
        if name in saved and saved[name] != (now := getattr(own, name, saved[name])):
            raise CheckpointError(
                f"holds an adapter whose {name} is {saved[name]!r}, and the model's is {now!r}, so "
                "it would act otherwise. Give the model the same, or pass strict=False."
            )


def _into_the_base(own: Mapping[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """peft has put the base model, and each layer that it adapts, into a wrapper."""
    places = {
        name.removeprefix(_PEFT_PREFIX)
        .replace(".base_layer.", ".")
        .replace(".original_module.", "."): name
        for name in own
    }
    return {name if name in own else places.get(name, name): it for name, it in weights.items()}


def _as_transformers_loads(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """It adds prefixes, renames and merges tensors, by rules of its own for each architecture."""
    given = {
        name: torch.from_numpy(it) if isinstance(it, np.ndarray) else it
        for name, it in weights.items()
    }
    try:
        with torch.random.fork_rng(devices=[]):  # it initialises what is missing
            loaded, report = type(model).from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=given,
                dtype=model.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception:  # such as a subclass with other arguments. The names then say what is amiss
        return weights
    shapes = {name: shape for name, shape, _ in report["mismatched_keys"]}
    absent = {*report["missing_keys"], *shapes}
    # A tied weight is as absent as the one that it is tied to.
    state = loaded.state_dict(keep_vars=True)
    unloaded = {id(it) for name, it in state.items() if name in absent}
    found = {name: it.detach() for name, it in state.items() if id(it) not in unloaded}
    misfits = shapes | dict.fromkeys(report["unexpected_keys"], ())
    return found | {name: torch.empty(shape, device="meta") for name, shape in misfits.items()}
