"""The trainer's tools for the weights, the gradients and what the loss function reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hookcore._contracts.errors import (
    CheckpointError,
    ConfigError,
    abridge,
    one_of,
    warn,
    whole_number,
)
from hookcore._contracts.patterns import Pattern, matching
from hookcore._contracts.refusals import check_same_tensors
from hookcore._data.batches import on_host
from hookcore._data.checksums import checksum_of
from hookcore._hook.summary import summary_of
from hookcore._state.digests import Digests
from hookcore._state.optimizers import MAIN
from hookcore._state.registry import Misfit

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hookcore._contracts.protocols import Average
    from hookcore._hook.base import Hook
    from hookcore._state.run_state import RunState
    from hookcore._state.weights import Parameter

_OF_THE_RUN = ("checkpoints", "safetensors", "swa.safetensors")


Tool = TypeVar("Tool", bound=Callable[..., Any])


def needs_weights(tool: Tool) -> Tool:
    """Marks a method of the trainer that a host with sharded weights refuses."""

    @wraps(tool)
    def checked(self: Steering, *arguments: Any, **options: Any) -> Any:
        self._state.hosting.refuse("weights", f"trainer.{tool.__name__}")
        return tool(self, *arguments, **options)

    return cast(Tool, checked)


class Steering:
    """Access to the weights and gradients. A `pattern` is a parameter's name, the name of a module
    that contains it, an fnmatch pattern for either, or a list of those. A pattern that matches
    nothing is an error."""

    work_dir: Path | None

    @property
    def weights_version(self) -> int:
        """A count that rises when the weights are overwritten, or edited after `fit`."""
        weights = self._state.weights
        weights.is_watched = True
        if self._state.phase.task != "fit":
            weights.notice_edits()
        return weights.version

    def __init__(self, state: RunState) -> None:
        self._state, self._engine, self._optimizers = state, state.engine, state.optimizers

    # Weights

    @needs_weights
    def parameters(self) -> dict[str, Parameter]:
        """Each parameter's `shape`, `dtype`, `trainable` and `saved`, by name. It copies
        nothing."""
        return self._state.weights.parameters()

    def summary(self, depth: int | None = None) -> str:
        """A table of each layer's trainable and frozen parameters, `depth` levels deep."""
        return summary_of(self.parameters(), depth and whole_number("depth", depth))

    @needs_weights
    def digests(self) -> Digests:
        """An object that checksums weights, batches and RNG states, for `FingerprintHook`."""
        return Digests(self._engine, self._optimizers.steps.values(), self._loss_row, self._lrs)

    def _lrs(self) -> tuple[float | None, ...]:
        found: list[float | None] = []
        for rates in self._optimizers.rates.values():
            found += rates.lrs()
        return tuple(found) or (None,)

    def _loss_row(self) -> tuple[Any, int]:
        own, step = self._state.phase.outputs, self._optimizers.steps.get(MAIN)
        if step is None or (own and "loss" in own):
            return [(own or {}).get("loss", 0.0)], 0
        return step.loss_row()

    @needs_weights
    def get_weights(
        self, pattern: Pattern = None, *, saved_only: bool = False
    ) -> dict[str, NDArray[Any]]:
        """NumPy copies of the parameters and buffers, by name.

        `saved_only` skips the parameters that `CheckpointHook(save_frozen=False)` leaves out.
        """
        weights = self._state.weights
        with weights.as_trained():
            chosen = _chosen(self._engine.weights.tensors(), pattern)
            left_out = weights.left_out.names() if saved_only else set()
            return {name: self.to_numpy(it) for name, it in chosen.items() if name not in left_out}

    def base_weights(self) -> dict[str, NDArray[Any]]:
        """The original values of each parameter that `CheckpointHook(save_frozen=False)` has left
        out and that has since been unfrozen or overwritten."""
        return self._state.weights.left_out.originals()

    @needs_weights
    def copy_weights(self, pattern: Pattern = None) -> dict[str, Any]:
        """Native copies of the parameters and buffers, which stay on the device."""
        return self._state.weights.copy(set(matching(self._engine.weights.tensors(), pattern)))

    @needs_weights
    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite some or all weights with arrays or native tensors."""
        self._state.weights.overwrite(weights)

    @needs_weights
    def set_trainable(self, pattern: Pattern, flag: bool) -> None:
        """Freeze or unfreeze parameters from the next update on. All ranks must do the same."""
        weights, aliases = self._engine.weights, self._engine.weights.aliases()
        if flag not in (True, False):
            raise ConfigError(f"set_trainable takes True or False, not {flag!r}.")
        names = {aliases.get(it, it) for it in matching(weights.trainable(), pattern)}
        if flag and (lost := self._optimizers.not_holding(names)):
            raise ConfigError(
                f"No optimizer holds {abridge(lost)}, so unfreezing would not train it. Build the "
                "optimizer with all parameters, frozen ones too, or add them to it first."
            )
        if flag:
            self._state.weights.left_out.before_changing(names)
        weights.set_trainable(dict.fromkeys(names, bool(flag)))

    @needs_weights
    def evaluate_with(self, weights: Mapping[str, Any], *, owner: Hook | None = None) -> None:
        """Use `weights` for this evaluation or prediction only. Call it in `before_val_epoch` or
        `before_predict_epoch`.

        `best=True` finds them in a checkpoint if `owner`'s state has them as "averaged weights".
        """
        if self._state.phase.mode == "train":
            raise ConfigError("evaluate_with belongs in before_val_epoch or before_predict_epoch.")
        self._state.weights.stand_in(weights, [None if owner is None else owner.name])

    @needs_weights
    @contextmanager
    def evaluating(
        self, weights: Mapping[str, Any] | None = None, *, seed: int | None = None
    ) -> Iterator[Any]:
        """A context manager that gives the model in evaluation mode, with `weights` instead of its
        own.

        No hooks run. The RNG is seeded with `seed`. Afterwards everything is as training left it.
        """
        state, own = self._state, self._engine.weights
        with state.random.forked(seed), state.apart_from_training(), own.evaluating():
            if weights:
                state.weights.stand_in(weights, [])
            with own.keeping_buffers():
                yield own.get_model()

    @needs_weights
    def average_weights(self, *, include_buffers: bool = False) -> Average:
        """Start a float32 moving average (EMA) at the current weights, on the device."""
        return self._engine.weights.average(include_buffers=include_buffers)

    @needs_weights
    def save_weights(
        self, path: str | os.PathLike[str], weights: Mapping[str, Any] | None = None
    ) -> None:
        """Write the model's weights, or the given ones, as safetensors. Call it on all ranks."""
        from hookcore._checkpoint.weights import write_weights

        engine, state = self._engine, self._state
        with state.weights.as_trained():
            if weights is None:
                weights = engine.weights.tensors() | state.evaluation_weights()
            write_weights(dict(weights), None if engine.ranks.rank else Path(path), engine.writer)
        self.note_written(path)

    def note_written(self, path: str | os.PathLike[str]) -> None:
        """Have `resume="restart"` move this file or folder of `work_dir` aside with the run."""
        from hookcore._checkpoint.restart import note_written

        if self.work_dir and not self._engine.ranks.rank and self._state.progress.step:
            note_written(self.work_dir, Path(path).absolute())

    @needs_weights
    def load_weights(
        self,
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        ema: bool = False,
        best: bool = False,
    ) -> None:
        """Load only the weights from a checkpoint, a run or a safetensors file.

        It also reads a Hugging Face folder, a peft adapter, a checkpoint of transformers or
        Lightning, and what cpu, modelscope, scepter and `paddle.Model.save` have written. Without
        `strict`, weights that are missing or of another shape are left as they are, with a warning.
        `ema` loads the EMA weights of the run's `ModelEmaHook`. `best` loads the weights that had
        the run's best score, which are the EMA weights if those were evaluated.
        """
        from hookcore._checkpoint.weights import read_weights

        place = Path(path).expanduser().absolute()
        found, left_out, extra, covers = read_weights(
            place, self._engine, ema=ema, best=best, strict=strict
        )
        found, own = self._state.weights.without_extra_state(found), self._engine.weights.tensors()
        own = {name: it for name, it in own.items() if name in found or name in (covers or own)}
        try:
            self._state.weights.left_out.check_state(left_out)
            base = self.base_weights()
            found |= {name: base[name] for name in left_out if name in base}
            own = {name: it for name, it in own.items() if name in found or name not in left_out}
        except Misfit as misfit:
            if strict:
                raise CheckpointError(f"{path} {misfit}") from None
        shapes = {name: tuple(it.shape) for name, it in own.items()}
        fitting = {name: it for name, it in found.items() if tuple(it.shape) == shapes.get(name)}
        if strict or not fitting:
            advice = "strict=False loads those that fit" if fitting else "no name fits in its shape"
            message = f"{path} holds another model's weights; {advice}"
            check_same_tensors(found, own, CheckpointError, message)
        elif len(fitting) < len(shapes):
            warn(f"{path} has no fitting weights for {abridge(shapes.keys() - fitting.keys())}.")
        self.set_weights(fitting)
        self._engine.weights.load_beside_weights(extra)
        if not (self._state.identity.has_stated or _is_of_the_run(place, self.work_dir)):
            values = [fitting[name] for name in sorted(fitting)]
            self._state.identity.loaded.append(checksum_of(values, self._engine.tensors))

    def norms(self, of: str | Mapping[str, Any], pattern: Pattern = None) -> dict[str, float]:
        """The L2 norm of each parameter's "weights" or, in `before_update`, "gradients".

        `of` may also be native tensors by name. It reads the device once.
        """
        if isinstance(of, Mapping):
            tensors = _chosen(dict(of), pattern)
        elif one_of("What to take norms of", of, ("weights", "gradients")) == "gradients":
            tensors = self._gradients("norms", pattern)
        else:
            self._state.hosting.refuse("weights", "trainer.norms")
            weights = self._engine.weights.tensors()
            names = self.parameters() if pattern is None else matching(weights, pattern)
            tensors = {name: weights[name] for name in names}
        return dict(zip(tensors, self._engine.tensors.norms(list(tensors.values())), strict=True))

    # In before_update

    def gradients(self, pattern: Pattern = None) -> dict[str, NDArray[Any]]:
        """NumPy copies of the gradients, by parameter name. Frozen parameters have none."""
        return self.to_numpy(self._gradients("gradients", pattern))  # type: ignore[no-any-return]

    def map_gradients(self, fn: Callable[[str, Any], Any], pattern: Pattern = None) -> None:
        """Replace each gradient with `fn(name, gradient)`, which works on native tensors."""

        def checked(name: str, gradient: Any) -> Any:
            new = fn(name, gradient)
            if not hasattr(new, "shape") or tuple(new.shape) != tuple(gradient.shape):
                raise ConfigError(
                    f"map_gradients' function must return a tensor of {name}'s shape, "
                    f"{tuple(gradient.shape)}, not {getattr(new, 'shape', new)!r}."
                )
            return new

        names = self._gradients("map_gradients", pattern).keys()
        self._optimizers.in_update("map_gradients").map_gradients(checked, names)

    def grad_norm(self) -> float:
        """The global L2 norm of the gradients."""
        return self._optimizers.in_update("grad_norm").grad_norm()

    def skip_update(self) -> None:
        """Skip this iteration's optimizer step, on all ranks.

        The weights and the optimizer state do not change.
        """
        self._optimizers.in_update("skip_update")
        self._optimizers.skip_requested = True

    def _gradients(self, tool: str, pattern: Pattern) -> dict[str, Any]:
        gradients = self._optimizers.in_update(tool).gradients()
        if pattern is None:
            return gradients
        weights, aliases = self._engine.weights, self._engine.weights.aliases()
        names = {aliases.get(it, it) for it in matching(weights.trainable() | gradients, pattern)}
        return {name: it for name, it in gradients.items() if name in names}

    # What the loss function reads

    @property
    def values(self) -> Mapping[str, float]:
        """The numbers that `set_value` has set, by name."""
        return self._state.values.view

    def set_value(self, name: str, number: float) -> None:
        """Set a number, such as a loss weight, for functions that have a parameter named `values`.
        It is saved and logged, and changing it causes no recompilation."""
        self._state.values.set(name, number)

    def to_numpy(self, value: Any) -> Any:
        """Copy the native tensors in a nested value to NumPy arrays."""
        return on_host(value, self._engine.tensors)


def _is_of_the_run(path: Path, work_dir: Path | None) -> bool:
    """Such weights change as the run goes on, and so do not say which experiment it is."""
    if work_dir is None:
        return False
    path, work_dir = path.resolve(), work_dir.resolve()
    return path == work_dir or any(path.is_relative_to(work_dir / it) for it in _OF_THE_RUN)


def _chosen(tensors: dict[str, Any], pattern: Pattern) -> dict[str, Any]:
    return {name: tensors[name] for name in matching(tensors, pattern)}
