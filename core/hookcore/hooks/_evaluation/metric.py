from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from hookcore import BaseTrainer, ConfigError, Hook, Priority
from hookcore.checks import one_of, suggest
from hookcore.hooks._evaluation.metric_kinds import Batch, Tally, tally_for


class MetricHook(Hook):
    """Computes a metric such as F1 or AUC over a whole evaluation or epoch.

    It logs `val/NAME`, or uses the evaluation's own prefix, before any hook that monitors the
    metric reads it. A result that is a dict is logged as `val/NAME/KEY`. Each sample counts once
    over all ranks.

    Args:
        metric: A function that takes NumPy arrays of all samples, or a torchmetrics,
            `paddle.metric` or `nnx.metrics` object. Each evaluation or epoch works on a copy of the
            object.
        inputs: Keys of the dict that the loss function returns, in the order of the metric's
            arguments; or a dict from an argument's name to its key.
        name: The metric's name.
        modes: "val", "train" or both. In training, the inputs are read from the device at each
            iteration, and are saved in checkpoints until the epoch ends.

    Example:
        ```python
        def accuracy(logits, labels):  # loss_fn returns "loss", "logits" and "labels"
            return (logits.argmax(-1) == labels).mean()

        hook = MetricHook(accuracy, ["logits", "labels"], name="accuracy")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        print(trainer.metrics.latest("val/accuracy"))
        ```
    """

    priority = Priority.HIGHEST

    def __init__(
        self,
        metric: Any,
        inputs: str | Sequence[str] | Mapping[str, str],
        *,
        name: str,
        modes: str | Sequence[str] = "val",
        priority: float | str | None = None,
    ) -> None:
        if not isinstance(name, str) or name in ("", "loss"):
            raise ConfigError(f'MetricHook needs a name other than "loss", not {name!r}.')
        super().__init__(priority=priority, name=f"{type(self).__name__}({name})")
        self.metric, self.metric_name = metric, name
        self.inputs = (inputs,) if isinstance(inputs, str) else inputs
        keys = self.inputs.values() if isinstance(self.inputs, Mapping) else self.inputs
        self._keys = list(keys) if isinstance(self.inputs, Mapping | Sequence) else []
        if not self._keys or not all(isinstance(it, str) for it in self._keys):
            raise ConfigError(
                f"{self.name}'s inputs must name keys of the loss function's dict, not {inputs!r}."
            )
        listed = [modes] if isinstance(modes, str) or not modes else modes
        self.modes = {one_of(f"{self.name}'s modes", it, ("val", "train")) for it in listed}
        self.reads_outputs = self._keys if "val" in self.modes else []
        self._padding: int | None = None
        self._new_tally()  # raises if it is no metric
        self._epoch: list[Batch] = []
        self._ranks: int | None = None
        """How many ranks this epoch began with."""
        self._passes: dict[str, Tally | list[Batch]] = {}

    def _new_tally(self) -> Tally:
        return tally_for(self.metric, self.inputs, self.name, self._padding)

    def get_triggered_stages(self) -> list[str]:
        idle = [f"_{it}_" for it in ("train", "val") if it not in self.modes]
        return [it for it in super().get_triggered_stages() if not any(word in it for word in idle)]

    def after_init(self, trainer: BaseTrainer) -> None:
        self._padding = trainer.host.padding if trainer.host else None
        if "train" in self.modes:
            trainer.keep_all_outputs()

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self._ranks != trainer.data_world_size:
            self._epoch, self._ranks = [], None

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._epoch, self._ranks = [], trainer.data_world_size

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._epoch += [trainer.to_numpy(self._picked(trainer, it)) for it in trainer.all_outputs]

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        batches, self._epoch = self._epoch, []
        # After a resume with other ranks, or without this hook, some of its samples are missing.
        if self._ranks == trainer.data_world_size:
            self._log(trainer, "train", batches)

    def before_val_epoch(self, trainer: BaseTrainer) -> None:
        # Alone, an object sums up as it goes, and so needs no memory for the whole set.
        self._passes[trainer.eval_name] = self._new_tally() if trainer.data_world_size == 1 else []

    def after_val_iter(self, trainer: BaseTrainer) -> None:
        batch, kept = self._picked(trainer, trainer.outputs), self._passes[trainer.eval_name]
        if isinstance(kept, list):
            kept.append(trainer.to_numpy(batch))
        else:
            kept.add(batch, trainer.to_numpy)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        self._log(trainer, trainer.eval_name, self._passes.pop(trainer.eval_name))

    def teardown(self, trainer: BaseTrainer) -> None:
        self._passes.clear()

    def _picked(self, trainer: BaseTrainer, outputs: Mapping[str, Any]) -> Batch:
        host = trainer.host
        for key in self._keys:
            if key not in outputs:
                source = f"the step of {host.name}" if host else "the loss function"
                advice = host.outputs_advice if host else "Return it beside the loss."
                raise ConfigError(
                    f"{self.name} needs {key!r}, and {source} has returned only "
                    f"{list(outputs)}.{suggest(key, outputs)} {advice}"
                )
        return [outputs[key] for key in self._keys]

    def _log(self, trainer: BaseTrainer, prefix: str, tally: Tally | list[Batch]) -> None:
        if isinstance(tally, list):
            # The ranks took batches in turn, so this is one process's order.
            shares = trainer.all_gather(tally, by_data_rank=True)
            turns, tally = zip_longest(*shares), self._new_tally()
            batches = [batch for turn in turns for batch in turn if batch is not None]
            for batch in batches:
                tally.add(batch, trainer.to_numpy)
        trainer.log(_flattened(f"{prefix}/{self.metric_name}", trainer.to_numpy(tally.result())))

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": list(self._epoch), "ranks": self._ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._ranks = list(state["epoch"]), state["ranks"]


def _flattened(name: str, result: Any) -> dict[str, Any]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, list | tuple):  # one number for each class, say
        keys = getattr(result, "_fields", range(len(result)))
        result = result[0] if len(result) == 1 else dict(zip(keys, result, strict=True))
    if not isinstance(result, Mapping):
        return {name: result}
    return {k: v for key, it in result.items() for k, v in _flattened(f"{name}/{key}", it).items()}
