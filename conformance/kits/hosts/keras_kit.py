"""Runs the scenarios through Keras' `fit`, `evaluate` and `predict`, with `HookCallback`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from hookcore import BaseTrainer
from hookcore._contracts.arguments import declared_arguments
from hookcore._data.outputs import named_outputs
from hookcore._data.sources import unwrapped
from hookcore._run.run import run_of
from hookcore._trainer import call_model
from hookcore.backends.keras import HookCallback, _private
from hookcore.backends.keras._engine import KerasEngine
from hookcore.backends.keras._host import samples_in
from hookcore.conformance._kit import Kit, Layer, NotTested
from hookcore.conformance.kits.hosts.script import Script
from hookcore.engine import Engine, EngineOptions
from hookcore.hosts import length_of
from hookcore.tools import map_batch, parts_of

# isort: split
import keras  # after the backend, whose error for a missing framework says how to install it
import numpy as np
from safetensors.numpy import load_file

_EPOCHS = "Keras' fit always has a limit in epochs."
_NO_MODE = "Keras' layers have no mode: they are told in each call."


class _Network(keras.Model):  # type: ignore[misc]
    """A scenario's function takes the model and the whole batch, where Keras calls the model on
    the inputs and a loss on its result. So in Keras' steps, `call` runs that function."""

    def __init__(self, apply: Callable[[Any, Any], Any], **layers: Any) -> None:
        super().__init__()
        for name, layer in layers.items():
            layer.name = name
            setattr(self, name, layer)
        self.__dict__.update(_apply_to=apply, _held={})  # past Keras' tracking
        self.built = True

    def __call__(self, x: Any, **options: Any) -> Any:
        if isinstance(x, Mapping):  # a whole batch, which a hook is evaluating by itself
            return self._held["script"].outputs_on(x, "val")
        return super().__call__(x, **options)

    def call(self, x: Any, training: bool = False) -> Any:
        step = self._held.pop("step", None)
        return self._apply_to(self, x) if step is None else step()

    def _with(self, mode: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """On JAX the batch comes after the variables' values."""
        *state, batch = arguments
        self._held["step"] = partial(self._held["script"].outputs_on, batch, mode)
        return *state, (keras.ops.zeros((samples_in(batch),)),)

    def train_step(self, *arguments: Any) -> Any:
        return super().train_step(*self._with("train", arguments))

    def test_step(self, *arguments: Any) -> Any:
        return super().test_step(*self._with("val", arguments))

    def predict_step(self, *arguments: Any) -> Any:
        return super().predict_step(*self._with("predict", arguments))

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(y_pred, Mapping):  # a hook is evaluating by itself
            y_pred = self._held["script"].outputs_on(x if y is None else (x, y), "val")
        if "loss" not in y_pred:
            raise NotTested("Keras' evaluation needs a loss.")
        return y_pred["loss"]

    def get_metrics_result(self) -> dict[str, Any]:
        """Keras' mean loss would not heed a "weight"."""
        return {}


class _Batches(_private.DataAdapter):  # type: ignore[misc]
    """Any of a scenario's data, which Keras' own adapters would make tuples of."""

    batch_size = None

    def __init__(self, data: Any, script: _KerasScript, *, is_for_training: bool = False) -> None:
        self._dataset, self._script, self._is_for_training = (
            unwrapped(data),
            script,
            is_for_training,
        )

    @property
    def num_batches(self) -> int | None:
        return length_of(self._dataset)

    def get_jax_iterator(self, super_batch: Any = None) -> Iterator[Any]:
        for part in parts_of(self._dataset) if self._is_for_training else ():
            getattr(part, "set_epoch", int)(self._script.trainer.epoch)
        yield from map(run_of(self._script.plain).state.engine.tensors.to_device, self._dataset)

    get_torch_dataloader = get_jax_iterator


class _KerasScript(Script):
    _eval_name = "test"
    _predicts: Any = None

    def __init__(self, kit: Kit, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        super().__init__(kit, model, optimizer, loss_fn, **options)
        if not isinstance(model, _Network):
            raise NotTested("The kit's script takes only the kit's own models.")
        if self.update_options.accumulate > 1:
            raise NotTested("Keras accumulates in its optimizer, and an iteration is one batch.")
        if self.update_options.clip_norm:
            optimizer.global_clipnorm = self.update_options.clip_norm
        if self.scheduler is not None:
            optimizer.learning_rate = self.scheduler
        model.compile(optimizer)
        self._given: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "set_trainable" and not self._early.has_run:  # the model keeps no such flag
            return partial(self._call_early, name)
        return super().__getattr__(name)

    def outputs_on(self, batch: Any, mode: str) -> Any:
        function: Any = self._predicts if mode == "predict" else self.functions[mode]
        if others := set(declared_arguments(function)) - {"train"}:
            raise NotTested(f"Keras has no {others.pop()!r} to give a function.")
        given = dict.fromkeys(declared_arguments(function), mode == "train")
        result = function(self.network, batch, **given)
        tensors = run_of(self.plain).state.engine.tensors
        return result if mode == "predict" else named_outputs(result, tensors, training=False)

    def _callback_for(self, **options: Any) -> None:
        """With other options than before, only a new one will do."""
        if self.callback is None or options != self._given:
            if self.callback is not None and not self.work_dir:
                raise NotTested("HookCallback keeps its options, so each fit must have the same.")
            self._given = options
            options = {"eval_name": self._eval_name, **self.callback_options, **options}
            self.callback = HookCallback(self.given_hooks, leave_average=False, **options)

    def _call(self, task: str, data: Any, **options: Any) -> Any:
        self.network._held["script"] = self  # noqa: SLF001
        batches = _Batches(data, self, is_for_training=task == "fit")
        return getattr(self.network, task)(batches, verbose=0, callbacks=[self.callback], **options)

    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        if isinstance(val, Mapping):
            raise NotTested("The host takes one set of data for an evaluation.")
        goes_on = resume == "auto" and not self.work_dir
        done = run_of(self.trainer).state.progress.finished_epochs if goes_on else 0
        options = {"max_iters": iters, "resume": None if resume == "auto" else resume}
        self._callback_for(**{name: it for name, it in options.items() if it is not None})
        self._call(
            "fit",
            train,
            validation_data=None if val is None else _Batches(val, self),
            validation_freq=1 if self.evaluates_epochs else [],
            epochs=epochs or iters,
            initial_epoch=done,
        )

    def evaluate_in_host(self, data: Any, name: str) -> None:
        if isinstance(data, Mapping):
            raise NotTested("The host takes one set of data for an evaluation.")
        if self.callback is None:
            self._eval_name = name
            self._callback_for()
        if name == self._eval_name:
            self._call("evaluate", data)
        else:  # the callback has another name for Keras' evaluation
            self.trainer.evaluate(data, name=name)

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        raise NotImplementedError("Keras may compile its step, so `predict` keeps the results.")

    def predict(
        self, data: Any, fn: Any = None, *, seed: Any = None, keep: bool = True
    ) -> list[Any]:
        if seed is not None:
            raise NotTested("A host's prediction takes no seed.")
        if self.callback is None:
            self._callback_for()
        self._predicts, self.network.predict_function = fn or call_model, None
        results: list[Any] = []
        keeper = keras.callbacks.LambdaCallback(
            on_predict_batch_end=lambda _, logs: results.append(logs["outputs"])
        )
        self.network._held["script"] = self  # noqa: SLF001
        self.network.predict(_Batches(data, self), verbose=0, callbacks=[self.callback, keeper])
        return self.trainer.to_numpy(results) if keep else []


class _PlainTrainer(BaseTrainer):
    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return KerasEngine(model)


def _in_turn(names: Sequence[str], model: Any, x: Any) -> Any:
    for name in names:
        x = getattr(model, name)(x)
    return x


class KerasKit(Kit):
    host_owns = frozenset(["update", "modes", "seeding", "logs"])
    has_boundary_before_epochs_end = False
    untested = MappingProxyType(
        {
            "data": "The kit's script has none of Keras' own kinds of data.",
            "dialects.cpu_stages_and_counters": _EPOCHS,
            "dialects.scepter_stages_and_counters": _EPOCHS,
            "looking_in.diff_finds_a_stray_draw_by_the_model": _NO_MODE,
            "whole_sets.containers_are_counted_in_samples": "Keras counts by the first input.",
            "belongings.an_edit_of_one_frozen_number_is_saved": "A variable is assigned whole.",
            "checkpoint_files.a_failed_background_write_is_raised_and_keeps_the_one_before": (
                "It needs the trainer's writer before the host has built the trainer."
            ),
            "dialects.a_hook_steps_the_scheduler": "A schedule of Keras' has no step to call.",
            "identity.another_seed_layer_or_base_model_is_refused": "HookCallback takes no seed.",
        }
    )

    def __init__(self, backend: str, elsewhere: Callable[[str], Any]) -> None:
        self.name, self._elsewhere = f"keras-{backend}", elsewhere
        self._is_here = keras.backend.backend() == backend

    def run_apart(self, scenario: str) -> Any:
        return None if self._is_here else self._elsewhere(scenario)

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> Any:
        if not self._is_here:
            raise NotTested(f"In this process Keras runs on {keras.backend.backend()}.")
        if options.get("precision", "fp32") != "fp32":
            raise NotTested("In Keras the precision is the layers' own.")
        return _KerasScript(self, model, optimizer, loss_fn, **options)

    def plain_trainer(self, model: Any, optimizer: Any) -> BaseTrainer:
        return _PlainTrainer(model, optimizer, None, default_hooks=False)

    def dot(self, initial: Sequence[float]) -> Any:
        model = _Network(lambda own, x: (x * own.w.value).sum(1))
        model.built = False
        model.w = model.add_weight((len(initial),), "zeros", name="w")
        model.w.assign(np.array(initial, "float32"))
        model.built = True
        return model

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        parts = []
        if batchnorm:
            parts.append(keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5))
            parts[0].build((None, len(layers[0][0])))
        for at, (matrix, bias) in enumerate(layers):
            dense = keras.layers.Dense(len(bias), "tanh" if at + 1 < len(layers) else None)
            dense.build((None, len(matrix)))
            dense.set_weights([matrix, bias])
            parts += [dense, keras.layers.Dropout(dropout, seed=at)]
        named = {f"layer{at}": it for at, it in enumerate(parts[:-1])}
        return _Network(partial(_in_turn, list(named)), **named)

    def group(self, **models: Any) -> Any:
        return _Network(lambda own, x: x, **models)

    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        if kind == "adamw":
            return keras.optimizers.AdamW(float(lr), weight_decay=0.01, epsilon=1e-9)
        return keras.optimizers.SGD(float(lr), momentum=0.9 if kind == "momentum" else 0.0)

    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        return keras.optimizers.schedules.ExponentialDecay(lr, 1, 0.5)

    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        """Keras' own `fit`, without hookcore's callback."""
        script, losses = _KerasScript(self, model, optimizer, loss_fn), []
        model._held["script"] = script  # noqa: SLF001
        for batch in batches:
            model.fit(_Batches([map_batch(self.tensor, batch)], script), verbose=0)
            losses.append(float(model.metrics[0].result()))
        return losses

    def tensor(self, array: Any) -> Any:
        return keras.ops.convert_to_tensor(array)

    def modes(self, model: Any) -> list[bool]:
        raise NotTested(_NO_MODE)

    def freeze_batchnorm(self, model: Any) -> None:
        raise NotTested(_NO_MODE)

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        return load_file(checkpoint / "model.safetensors")
