"""The evaluation and prediction loop of transformers' Trainer, told to a `Driver`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hookcore._data.outputs import host_scalar
from hookcore._data.sizes import leading_size
from hookcore.backends.torch._hosts.bridge import Bridge, patched, without_padding
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.backends.torch.transformers import _private as private


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def named_outputs(result: Any, inputs: Any) -> dict[str, Any]:
    """What `compute_loss(return_outputs=True)` has returned, and the labels."""
    loss, outputs = result if isinstance(result, tuple) else (result, {})
    named = dict(outputs) if isinstance(outputs, Mapping) else {"outputs": outputs}
    named.pop("past_key_values", None)
    has_labels = isinstance(inputs, Mapping) and "labels" in inputs
    labels = {"labels": inputs["labels"]} if has_labels else {}
    return {**labels, **named, **({} if loss is None else {"loss": loss})}


def loss_as_eval_fn(host: Any) -> Callable[[Any, Any], dict[str, Any]]:
    """For a hook's own `trainer.evaluate`, on batches as the host's collator makes them."""

    def eval_fn(model: Any, batch: Any) -> dict[str, Any]:
        inputs = private.prepared(host, batch)
        with host.compute_loss_context_manager():
            return named_outputs(host.compute_loss(model, inputs, return_outputs=True), batch)

    return eval_fn


def pass_name(prefix: str) -> str:
    """`eval` is our `val`, and `eval_NAME` a set of that name."""
    name = "val" if prefix == "eval" else prefix.removeprefix("eval_")
    return "train_set" if name == "train" else name


class TransformersPasses(Bridge):
    def __init__(self, trainer: HostedTrainer, host: Any) -> None:
        super().__init__(trainer)
        self.host = host
        self._outputs: dict[str, Any] = {}

    def send_logs(self, *, now: bool) -> None:
        """At once, since the host gives a value the step at which it gets it."""
        values, self.trainer.unsent = self.trainer.unsent, {}
        if values:
            is_due = self.host.control.should_log
            self.host.log({name: float(it) for name, it in values.items()})
            self.host.control.should_log = is_due

    def run_pass(self, loop: Callable[[], Any], loader: Any, prefix: str, mode: str) -> Any:
        host, trainer, name = self.host, self.trainer, pass_name(prefix)
        host.model.eval()
        # Before weights are lent to the model, as the host's own call would move them.
        if callable(switch := getattr(host.optimizer, "eval", None)):
            switch()
        self.begin_pass(mode, name, length_of(loader))
        with (
            patched(host, "prediction_step", partial(partial, self._predict)),
            patched(host, "compute_loss", partial(partial, self._note_outputs)),
        ):
            output = loop()
        own = {
            key.removeprefix(f"{prefix}_"): host_scalar(it) for key, it in output.metrics.items()
        }
        own.pop("model_preparation_time", None)
        means = self.end_pass({key: it for key, it in own.items() if it is not None})
        # So that the host logs them with its own, and metric_for_best_model can name them.
        for key in means.keys() & trainer.unsent.keys():
            output.metrics[f"{prefix}_{key.removeprefix(f'{name}/')}"] = means[key]
            del trainer.unsent[key]
        return output

    def _note_outputs(self, compute: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        given = dict(inputs) if isinstance(inputs, dict) else inputs  # it may take the labels out
        result = compute(model, inputs, *more, **named)
        self._outputs = named_outputs(result, given)
        return result

    def _predict(self, step: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        self.run.begin_iter(inputs)
        inputs = self.trainer.batch
        result = loss, logits, _ = step(model, inputs, *more, **named)
        size = int(leading_size(inputs))  # if in doubt the first input's, as in transformers
        real = self._real_samples(size)
        outputs = logits
        if self.trainer.mode == "val":
            outputs = {**({} if logits is None else {"logits": logits}), **self._outputs}
            if loss is not None:
                outputs["loss"] = loss
        self.run.record(
            without_padding(outputs, size, real) if real < size else outputs, samples=real
        )
        self._outputs = {}
        self.run.end_iter()
        return result

    def _real_samples(self, size: int) -> int:
        """accelerate fills the ranks' last batches with samples from the start."""
        state = self.host.accelerator.gradient_state
        if self.trainer.world_size == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return size
        return int(min(size, max(0, state.remainder - self.trainer.rank * size)))
