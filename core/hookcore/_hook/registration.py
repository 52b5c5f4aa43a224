"""Checks that refuse a mistaken hook when the trainer is built."""

import difflib
import inspect
import types
from collections.abc import Iterable

from hookcore._contracts.arguments import signature
from hookcore._contracts.errors import ConfigError
from hookcore._data.objects import names_used
from hookcore._hook.base import FALLS_THROUGH_TO, STAGES, Hook
from hookcore._hook.priority import priority_value

ADAPTER = "__hookcore_hook__"
"""An object with this method may stand in a hook list. It is given the hooks before it in the
list, and returns the `Hook` that runs for it, or a list. One with a true `wins_ties` runs before
the hooks of its priority that were given earlier."""

ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*STAGES, *FALLS_THROUGH_TO.values()), ("trainer",)),
    "before_checkpoint": ("trainer", "folder"),
    "after_checkpoint": ("trainer", "path"),
    "on_error": ("trainer", "error"),
    "on_probe": ("trainer", "name", "value"),
    "state_dict": (),
    "load_state_dict": ("state",),
}

# What Lightning, Keras, Paddle, transformers, MMEngine, scepter and cpu call our stages.
OURS_FOR = {
    theirs: ours
    for ours, names in {
        "before_run": "on_train_begin on_train_start on_fit_start before_train before_solve setup",
        "after_run": "on_train_end on_fit_end after_train after_solve",
        "before_train_epoch": "on_epoch_begin on_epoch_start on_train_epoch_start before_all_iter",
        "after_train_epoch": "on_epoch_end on_train_epoch_end after_all_iter",
        "before_train_iter": "on_batch_begin on_batch_start on_train_batch_begin "
        "on_train_batch_start on_step_begin",
        "after_train_iter": "on_batch_end on_train_batch_end on_step_end",
        "before_update": "on_after_backward on_before_optimizer_step on_pre_optimizer_step",
        "before_val_epoch": "on_eval_begin on_test_begin on_validation_start before_val "
        "on_validation_epoch_start before_test before_test_epoch",
        "after_val_epoch": "on_eval_end on_test_end on_validation_end on_evaluate after_val "
        "on_validation_epoch_end after_test after_test_epoch",
        "before_val_iter": "on_eval_batch_begin on_test_batch_begin on_validation_batch_start",
        "after_val_iter": "on_eval_batch_end on_test_batch_end on_validation_batch_end",
        "before_predict_epoch": "on_predict_begin on_predict_start",
        "after_predict_epoch": "on_predict_end",
        "before_predict_iter": "on_predict_batch_begin on_predict_batch_start",
        "after_predict_iter": "on_predict_batch_end",
        "after_checkpoint": "on_save",
        "state_dict": "on_save_checkpoint before_save_checkpoint",
        "load_state_dict": "on_load_checkpoint after_load_checkpoint set_state_dict",
        "on_error": "on_exception",
    }.items()
    for theirs in names.split()
}


def listed(hooks: object) -> list[Hook]:
    """Return `hooks` as a list, having checked each by itself."""
    if not isinstance(hooks, Iterable) or isinstance(hooks, str | dict):
        raise ConfigError(f"hooks must be a list of hooks, not {hooks!r}. Write hooks=[...].")
    found: list[Hook] = []
    for hook in hooks:
        adapt = getattr(type(hook), ADAPTER, None)
        made = hook if adapt is None else adapt(hook, tuple(found))
        found += map(_checked, made if adapt and isinstance(made, list) else [made])
    return found


def in_order(hooks: list[Hook]) -> tuple[Hook, ...]:
    """Sort `hooks` by priority, having checked that they can work together."""
    for index, hook in enumerate(hooks):
        for earlier in hooks[:index]:
            _check_pair(earlier, hook)
    ties = [hook for hook in reversed(hooks) if getattr(hook, "wins_ties", False)]
    ties += [hook for hook in hooks if not getattr(hook, "wins_ties", False)]
    return tuple(sorted(ties, key=lambda hook: priority_value(hook.priority, hook.name)))


def _checked(hook: object) -> Hook:
    if isinstance(hook, type):
        raise ConfigError(
            f"{hook.__name__} is a class, and a hook must be an instance. "
            f"Write {hook.__name__}() in the list."
        )
    if not isinstance(hook, Hook):
        raise ConfigError(
            f"{hook!r} in the hook list is not a hook: its class, {type(hook).__name__}, "
            "must derive from hookcore.Hook."
        )
    if not isinstance(hook.name, str) or not hook.name:
        raise ConfigError(f"{type(hook).__name__}'s name must be a text, not {hook.name!r}.")
    priority_value(hook.priority, hook.name)
    _check_method_names(hook)
    _check_signatures(hook)
    if hasattr(hook, "state_dict") != hasattr(hook, "load_state_dict"):
        raise ConfigError(
            f"{hook.name} has only one of state_dict and load_state_dict, so it cannot resume. "
            "Define both."
        )
    return hook


def _check_pair(first: Hook, second: Hook) -> None:
    if first is second:
        raise ConfigError(f"The same {first.name} object is in the hook list twice. Remove one.")
    if first.owns is not None and first.owns == second.owns:
        raise ConfigError(
            f"{first.name} and {second.name} both control {first.owns}, which can have only one "
            "owner. Keep one of them and give it the options of both."
        )
    if first.checkpointable and second.checkpointable and first.name == second.name:
        raise ConfigError(
            f"Two hooks with state are named {first.name!r}, so a checkpoint could not tell them "
            "apart. Give each its own name, with name=... or by setting hook.name."
        )


def _check_method_names(hook: Hook) -> None:
    methods = {
        name: member
        for owner in reversed(type(hook).__mro__)
        for name, member in vars(owner).items()
        if inspect.isfunction(member)
    }
    helpers = {name for method in methods.values() for name in names_used(method.__code__)}
    for name, method in methods.items():
        if name.startswith("_") or name in ARGUMENTS or name in helpers or hasattr(Hook, name):
            continue
        meant = OURS_FOR.get(name) or _nearest_stage(name, method)
        if meant is not None:
            raise ConfigError(
                f"{hook.name}.{name} is not a hookcore stage and would never run. Did you mean "
                f"{_signature(meant)}? If it is a helper, start its name with an underscore."
            )


def _nearest_stage(name: str, method: types.FunctionType) -> str | None:
    looks_like_a_stage = name.startswith(("before_", "after_")) or (
        name.startswith("on_") and method.__code__.co_varnames[1:2] == ("trainer",)
    )
    nearest = difflib.get_close_matches(name, ARGUMENTS, 1, 0 if looks_like_a_stage else 0.85)
    return nearest[0] if nearest else None


def _check_signatures(hook: Hook) -> None:
    for name, arguments in ARGUMENTS.items():
        if not hasattr(hook, name):
            continue
        method = getattr(hook, name)
        if getattr(method, "__func__", None) is getattr(Hook, name, ...):
            continue
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise ConfigError(
                f"{hook.name}.{name} is async or a generator, so its body would never run. "
                "Make it a plain method."
            )
        try:
            signature(method).bind(*arguments)
        except TypeError:
            raise ConfigError(
                f"{hook.name}.{name} has the wrong signature. Define it as {_signature(name)}."
            ) from None
        except ValueError:  # a built-in callable, whose signature is unknown
            continue


def _signature(name: str) -> str:
    return f"{name}({', '.join(('self', *ARGUMENTS[name]))})"
