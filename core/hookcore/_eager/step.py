"""The update as PyTorch and Paddle make it: gradients gather on the parameters, op by op."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from hookcore._contracts.errors import CheckpointError, ConfigError, UnsupportedError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols import Communicator, Row, own_count, repeated_in
from hookcore._data.micro_batches import Parts, PartSize
from hookcore._data.outputs import make_row, named_outputs, with_grad_norm
from hookcore._data.random_state import RandomState
from hookcore._data.sizes import leading_size
from hookcore._eager.closure import Closure, needs_closure
from hookcore._eager.gradients import EagerGradients
from hookcore._eager.model import EagerTensors, EagerWeights
from hookcore._eager.rank_totals import RankTotals
from hookcore._eager.replicas import Replicas
from hookcore._eager.voids import VoidBatches

_ONLY_LOSS = ("loss",)


class EagerStep(EagerGradients):
    """Weighted accumulation, loss scaling and skipping, around a framework's own optimizer.

    The loss scale is kept here rather than in the frameworks' scalers, so that it joins the
    accumulation weight in one multiplication and follows one rule on every backend.
    """

    forward: Callable[[Any], Any]
    """Calls the loss function on a batch, at the chosen precision."""
    random: RandomState
    """The engine's, which a step that is tried again puts back."""

    def __init__(
        self,
        optimizer: Any,
        weights: EagerWeights,
        tensors: EagerTensors,
        ranks: Communicator,
        *,
        scales_loss: bool,
        data_ranks: Communicator | None = None,
    ) -> None:
        super().__init__(optimizer, weights, tensors)
        self.ranks, self._data_ranks = ranks, data_ranks or ranks
        self._scales_loss = scales_loss
        self._wants_closure = any(map(needs_closure, self.optimizers))
        self._batches: list[Any] = []
        self._edits: list[Callable[[], None]] = []
        self._window: list[dict[str, Any]] | None = None
        self._result: Any = {}
        self._rows: list[Row] = []
        self._buffers: dict[str, Any] = {}
        self._skipped = 0
        self._voids = VoidBatches(self, tensors)
        self._unit = 0.0
        self._rank_totals = RankTotals(tensors, ranks, self._data_ranks.world_size)
        self._replicas: Replicas | None = None
        self._wrapped: set[int] | None = None
        """The parameters whose gradients the user's own wrapper averages."""
        self._made_alike: set[int] = set()
        self._tensor_type = tensors.framework.Tensor
        self.configure(UpdateOptions())

    @abstractmethod
    def optimizer_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_optimizer_state(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def check_optimizer_state(self, state: dict[str, Any]) -> None: ...

    def refuse_closure(self, loss_fn: Any) -> None:
        """In the two cases in which none can be given."""
        if (
            loss_fn is not None
            and self._wants_closure
            and (self._scales_loss or self.optimizers[1:])
        ):
            raise ConfigError(
                f"{self._kind()} needs a closure, which works neither in fp16 nor in a list of "
                'optimizers. Use it alone, with precision="bf16" or "fp32".'
            )

    def replicate(self, replicas: Replicas) -> None:
        """Average the gradients over ranks."""
        self._replicas, self.forward = replicas, partial(replicas.call, self.forward)

    def rely_on_users_wrapper(self, parameters: list[Any]) -> None:
        """Instead of `replicate`: the user's own wrapper averages these parameters' gradients.

        Those of the optimizer's other parameters are averaged after the backward pass.
        """
        self._wrapped = set(map(id, parameters))

    def start_alike(self, parameters: Iterable[Any]) -> None:
        """Give rank 0's values to those that the user's wrapper has not."""
        known = self._made_alike | (self._wrapped or set())
        if new := [it for it in parameters if id(it) not in known]:
            self._made_alike.update(map(id, new))
            self.broadcast(new)

    def no_loss(self, batch: Any) -> Any:
        raise ConfigError("trainer.update() needs a loss_fn for this optimizer.")

    def no_gradient(self) -> ConfigError:
        return ConfigError(
            "The loss has no gradient: it does not depend on any trainable parameter. Look for a "
            "detach, a conversion to NumPy, or a model that is frozen."
        )

    def map_gradients(self, fn: Callable[[str, Any], Any], names: Collection[str]) -> None:
        def edit() -> None:
            for name, gradient in self.gradients().items():
                if name in names:
                    self.replace_gradient(gradient, fn(name, gradient))

        with self.weights.without_gradients():
            edit()
        if self._wants_closure:  # each further evaluation of the loss gets the same
            self._edits.append(edit)

    def replace_gradient(self, gradient: Any, new: Any) -> None:
        if new is not gradient:
            self.tensors.copy_into(gradient, new)

    def configure(self, options: UpdateOptions) -> None:
        self.options = options
        self.part_size = options.micro_batch and PartSize(options.micro_batch, "training")
        if options.micro_batch == "auto" and self._passes_communicate():
            raise UnsupportedError(
                'micro_batch="auto" cannot try a step again on one rank alone where its passes '
                "talk to the others, as with sharded parameters, SyncBatchNorm or a parallel "
                "wrapper of your own. Give a number, such as micro_batch=8."
            )
        self._scale = options.loss_scale if self._scales_loss else 1.0
        self._steady_updates = 0
        self._clips = options.clip_norm is not None or options.clip_value is not None
        self._checks = options.skip_nonfinite or self._scales_loss
        self._is_plain = self.ranks.world_size == 1 and not self._scales_loss

    def _passes_communicate(self) -> bool:
        kinds = {kind.__name__ for it in self.weights.modules() for kind in type(it).__mro__}
        return self.ranks.world_size > 1 and (self._wrapped is not None or "SyncBatchNorm" in kinds)

    def backward(self, batches: list[Any]) -> None:
        if self.options.skip_nonfinite:
            self._buffers = self.weights.copy_buffers()
        self._batches, self._edits = batches, []
        if self.part_size is not None and self.part_size.is_auto:
            self._find_gradients_that_fit()
        else:
            self._find_gradients()

    def _find_gradients(self) -> None:
        self._forget_passes()
        if not self._is_plain or len(self._batches) > 1 or self.part_size is not None:
            self._make_passes(sends_last=True)
            self._finish_window()
        elif (loss := self._loss(self._batches, 0)) is not None:
            self._voids.backpropagate(loss)

    def _forget_passes(self) -> None:
        self.zero_gradients()
        self._voids.forget()
        self._rows, self._window = [], None if self._window is None else []

    def _find_gradients_that_fit(self) -> None:
        """A failed backward pass leaves some gradients written, so the window starts again. All
        passes stay on this rank, which can so try again without the others."""
        random, buffers = self.random.get(), self.weights.copy_buffers()

        def undo() -> None:
            self._result = {}
            self._forget_passes()
            self.random.set(random)
            self.weights.restore_buffers(buffers)

        self._forget_passes()
        passes = partial(self._make_passes, sends_last=False)
        self.part_size.attempt(passes, self._batches, self.tensors, undo)
        if self._replicas is not None:
            self.ranks.before_gradients()
            self._replicas.begin_without_a_pass()
        self._finish_window()

    def apply(self, skip: bool) -> Collection[Row]:
        if self._checks:
            skip = self._found_nonfinite() or skip
        if skip:
            self._skipped += 1
            return self._rows
        rows = with_grad_norm(self._rows, self.clip_gradients()) if self._clips else self._rows
        if self.weights.is_watched:
            self.weights.before_moving(self.parameters())
        if self._wants_closure:
            reported = self._rows, self._result, self._window
            closure = Closure(self.parameters(), self.tensors, self._mean_loss(), self._again)
            self.optimizers[0].step(closure)
            self._rows, self._result, self._window = reported
        else:
            self.step_optimizers()
        return rows

    def step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _again(self) -> Any:
        self._find_gradients()
        with self.weights.without_gradients():
            for edit in self._edits:
                edit()
        if self._clips:
            self.clip_gradients()
        return self._mean_loss()

    def _mean_loss(self) -> Any:
        import numpy as np

        losses, weights = np.array(self._losses_and_weights()[1] or [(0.0, 1.0)]).T
        return self.tensors.to_device(np.array(np.average(losses, weights=weights / weights.sum())))

    def _losses_and_weights(self, *more: Any) -> tuple[list[float], list[tuple[float, float]]]:
        """`more`, and the losses that have any weight, in one read."""
        others, *rows = self.tensors.read([list(more), *(values for _, values in self._rows)])
        places = [names.index("loss") - len(names) for (names, _), _ in self._rows]
        return others, [
            (row[at], row[0]) for at, row in zip(places, rows, strict=True) if row[0] > 0
        ]

    def _loss(self, batches: list[Any], index: int) -> Any:
        """None for a batch that has nothing to learn from."""
        tensors = self.tensors
        batch = batches[index] = tensors.to_device(batches[index])
        result = self.forward(batch)
        samples = leading_size(batch)
        if type(result) is self._tensor_type and not result.shape and type(samples) is int:
            self._result = result.detach()
            self._rows.append(((_ONLY_LOSS, samples), [samples, tensors.for_later(self._result)]))
            return result
        outputs = named_outputs(result, tensors, training=True)
        self._result = tensors.detach(outputs)
        self._rows.append(make_row(outputs, samples, tensors))
        if self._window is not None and self._is_own(batches, index):
            self._window.append(self._result)
        if "weight" not in outputs:
            return outputs["loss"]
        return self._voids.loss_of(outputs, is_wrapped=self._wrapped is not None)

    def _make_passes(self, *, sends_last: bool) -> None:
        batches, replicas = self._batches, self._replicas
        if replicas is not None:
            replicas.begin()
        parts = None if self.part_size is None else self._in_parts(batches)
        window, results = parts or batches, {}
        unsent = len(window) - sends_last
        if unsent:
            with self.without_sync() if replicas is None else replicas.no_sync():
                for index in range(unsent):
                    self._weighted_backward(window, index, sends=False)
                    if parts and (self._window is not None or index >= parts.spans[-1].start):
                        results[index] = self.outputs()
        if sends_last:
            self._weighted_backward(window, unsent, sends=True)
        if parts:
            whole = parts.joined({**results, len(parts) - 1: self.outputs()}, self.tensors)
            self._result = whole[len(batches) - 1]
            if self._window is not None:
                self._window = [it for at, it in whole.items() if self._is_own(batches, at)]

    def _in_parts(self, batches: list[Any]) -> Parts | None:
        """None if they are small enough as they are."""
        if self.part_size.most is None:
            return None
        batches[:] = map(self.tensors.to_device, batches)
        parts = Parts(batches, self.part_size.most)
        if self.ranks.world_size > 1 and self._passes_communicate():
            parts.pad(int(self.ranks.maximum([len(parts)])[0]))
        return parts if len(parts) > len(batches) else None

    def _is_own(self, batches: list[Any], index: int) -> bool:
        is_copy = index in repeated_in(batches) and self._data_ranks.rank > 0
        return not is_copy and index < own_count(batches)

    def _finish_window(self) -> None:
        if self.ranks.world_size > 1:
            total = self._combine_ranks()
        else:
            shares = [values[0] for _, values in self._rows]
            on_device = any(map(self.tensors.is_tensor, shares))
            total = sum(self.tensors.stack(shares) if on_device else shares)
        # The engines average over data ranks, and the total has each one's weight once for each
        # of its ranks: the world size undoes both. Where nothing has any weight the gradients
        # are zero, and must not be divided by zero.
        numerator = self._unit * self.ranks.world_size / self._scale
        if self.tensors.is_tensor(total):
            total = self.tensors.stack([total])[0]
            divisor = self.tensors.framework.where(total > 0, total, total + 1)
            self.scale_gradients(numerator / divisor)
        elif total and numerator != total:
            self.scale_gradients(numerator / total)

    def _combine_ranks(self) -> Any:
        """Give every rank the same gradients, metrics and buffers. Return the total weight."""
        replicas, totals = self._replicas, self._rank_totals
        parameters = self.parameters() if replicas is None else replicas.parameters()
        own = frozenset(at for at, it in enumerate(parameters) if it.grad is not None)
        row, total = totals.sum(self._rows, own, replicas)
        self._rows = [row]
        if replicas is not None:
            replicas.settle(totals.with_gradient)
        else:
            trained = (parameters[at] for at in sorted(totals.with_gradient))
            if missed := [it for it in trained if id(it) not in (self._wrapped or ())]:
                self.start_alike(missed)
                self.average_gradients(missed)
        self.weights.agree_on_buffers()
        if not self._checks:
            self._voids.refuse_spoilt_gradients()
        return total

    def _weighted_backward(self, batches: list[Any], index: int, *, sends: bool) -> None:
        loss = self._loss(batches, index)
        layout, (weight, *values) = self._rows[-1]
        if self.ranks.world_size > 1 and index in repeated_in(batches):
            weight = self.tensors.stack([weight])[0] / self._data_ranks.world_size
            self._rows[-1] = layout, [weight, *values]
        if index >= own_count(batches):
            weight = 0
            self._rows[-1] = layout, [weight, *values]
        if index == len(batches) - 1:
            self.forward_ended_at = perf_counter()
        if sends:
            self.ranks.before_gradients()
        if not self._unit:
            # A window's total weight is known only at its end. Meanwhile a power of two of
            # about that size keeps gradients in fp16's range, and it rounds nothing.
            [estimate] = self.ranks.maximum([float(weight) * len(batches)])
            self._unit = 2.0 ** round(math.log2(estimate)) if 0 < estimate < math.inf else 1.0
        if self.tensors.is_tensor(weight):
            weight = self.tensors.stack([weight])[0]
        if loss is not None:
            self._voids.backpropagate(loss * (weight * (self._scale / self._unit)))

    def _found_nonfinite(self) -> bool:
        """The one host read of an update that may be skipped. All ranks see the same."""
        [norm], losses = self._losses_and_weights(self.norm())
        bad_loss = not all(math.isfinite(loss) for loss, _ in losses)
        if bad_loss:  # the same forward pass has spoilt the running statistics
            self.weights.restore_buffers(self._buffers)
        elif self._scales_loss and self.options.loss_scale_growth is not None:
            self._steady_updates += 1
            if not math.isfinite(norm):
                self._scale, self._steady_updates = self._scale / 2, 0
            elif self._steady_updates >= self.options.loss_scale_growth:
                self._scale, self._steady_updates = min(self._scale * 2, 2.0**60), 0
        return bad_loss or not math.isfinite(norm)

    def outputs(self) -> dict[str, Any]:
        return self._result if isinstance(self._result, dict) else {"loss": self._result}

    def loss_row(self) -> tuple[Any, int]:
        is_bare = type(self._result) is self._tensor_type
        return ([self.tensors.for_later(self._result)], 0) if is_bare else super().loss_row()

    def has_weight(self) -> bool:
        return "weight" in self.outputs()

    def keep_window_outputs(self) -> None:
        self._window = []

    def window_outputs(self) -> list[dict[str, Any]]:
        return self._window or ([] if isinstance(self._result, dict) else [self.outputs()])

    def skipped(self) -> int:
        return self._skipped

    def set_skipped(self, count: int) -> None:
        self._skipped = count

    def grad_norm(self) -> float:
        return self.tensors.read([[self.norm()]])[0][0]

    def loss_scale(self) -> float:
        return self._scale

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.optimizer_state(),
            "kind": self._kind(),
            "parameters outside the model": self._outside(),
            "skipped": self._skipped,
            "unit": self._unit,
            "loss_scale": (self._scale, self._steady_updates) if self._scales_loss else None,
            # Where a number lies in the ranks' messages decides how its sum rounds.
            "summed metrics": self._rank_totals.names,
            "late parameters": sorted(self._replicas.late) if self._replicas else [],
        }

    def check_state(self, state: dict[str, Any]) -> None:
        if state["kind"] != self._kind():
            raise CheckpointError(f"It is {state['kind']}'s, not {self._kind()}'s.")
        self.check_optimizer_state(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_optimizer_state(state)
        for name, parameter in self._outside().items():
            self.tensors.copy_into(parameter, state["parameters outside the model"][name])
        self._skipped, self._unit = state["skipped"], state["unit"]
        self._rank_totals.names = tuple(state.get("summed metrics", _ONLY_LOSS))
        if self._replicas is not None:
            self._replicas.late = frozenset(state.get("late parameters", ()))
        if self._scales_loss and state["loss_scale"]:
            self._scale, self._steady_updates = state["loss_scale"]
