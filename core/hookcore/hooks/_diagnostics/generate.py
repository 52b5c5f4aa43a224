from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook
from hookcore.checks import nowhere_to_write, whole_number
from hookcore.hooks._diagnostics.probes.data import Report
from hookcore.hooks._diagnostics.probes.folder import remove_after, write_step
from hookcore.hooks._pretrained import check_model, model_with, scored_weights

_TENSOR_KINDS = {"torch": "pt", "paddle": "pd"}
_FOLDER, _PREFIX = "train_probe", "step"
_LENGTHS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")


class GenerateHook(PeriodicHook):
    """Generates text from fixed prompts during training. The texts are logged as the probe
    "generated".

    The model is in the same state as in an evaluation, so with a `ModelEmaHook` it has the EMA
    weights. Training's RNG state is not affected. The texts are written to `train_probe/step-N`,
    with or without a `ProbeDataHook`.

    Args:
        prompts: Strings, or chats as lists of messages for the tokenizer's chat template.
        tokenizer: It is called on each prompt, and its `decode` on each result.
        every: How often to generate.
        seed: The seed for sampling. It is the same each time, so that only the weights change the
            texts.
        name: The probe's name, if not "generated".
        options: Keyword arguments for the model's `generate`, such as `max_new_tokens` and
            `do_sample`.

    Example:
        ```python
        hook = GenerateHook(["Once upon a time"], tokenizer, max_new_tokens=20)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    needs_weights = True

    def __init__(
        self,
        prompts: str | Sequence[Any],
        tokenizer: Any,
        every: int | str | Every | None = "1 epoch",
        *,
        seed: int = 0,
        priority: float | str | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        is_listed = hasattr(prompts, "__iter__") and not isinstance(prompts, str | Mapping)
        self.prompts = list(prompts) if is_listed else [prompts]
        if not self.prompts or not all(isinstance(it, str) or _is_chat(it) for it in self.prompts):
            raise ConfigError(
                f"{self.name}'s prompts must be a list of texts, or of chats that are each a list "
                f"of messages, not {prompts!r:.200}."
            )
        if not (callable(tokenizer) and hasattr(tokenizer, "decode")):
            raise ConfigError(
                f"{self.name} needs a tokenizer that can be called and has decode, not "
                f"{tokenizer!r:.200}."
            )
        self.tokenizer, self.options = tokenizer, options
        self.seed = whole_number(f"{self.name}'s seed", seed, minimum=0)
        self._probe = self._wanted = name or "generated"
        self._has_begun = False

    def after_init(self, trainer: BaseTrainer) -> None:
        check_model(trainer, "generate", self.name)
        alike = [
            it for it in trainer.hooks if isinstance(it, GenerateHook) and it.name == self.name
        ]
        at = alike.index(self) if self in alike else 0
        self._probe = f"{self._wanted}-{at + 1}" if at else self._wanted

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit":
            return
        is_heard = any("on_probe" in it.get_triggered_stages() for it in trainer.hooks)
        if trainer.work_dir is None and not is_heard:
            raise nowhere_to_write(self.name)
        self._has_begun = False
        if hasattr(model_with("generate", trainer.model, self.name), "can_generate"):
            self._try_one_token(trainer)

    def _try_one_token(self, trainer: BaseTrainer) -> None:
        """transformers checks the options only when it generates, which may be hours from now."""
        options = {name: it for name, it in self.options.items() if name not in _LENGTHS}
        try:
            self._generate(trainer, {}, options | {"max_new_tokens": 1})
        except (ValueError, TypeError, AttributeError) as error:
            raise ConfigError(f"{self.name} cannot generate with this model: {error}") from error

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._set_later_texts_aside(trainer)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        if not self._has_begun:  # at step 0, all are an earlier run's
            self._set_later_texts_aside(trainer)
        super().before_train_epoch(trainer)

    def _set_later_texts_aside(self, trainer: BaseTrainer) -> None:
        self._has_begun = True
        if trainer.is_main and trainer.work_dir and (trainer.work_dir / _FOLDER).is_dir():
            remove_after(trainer.work_dir / _FOLDER, _PREFIX, trainer.step)

    def on_interval(self, trainer: BaseTrainer) -> None:
        if trainer.rollback_before is not None:
            return
        trainer.metrics.read()  # a diverged run is to end with its own error, not with sampling's
        # On all ranks, since each may hold only a part of the model.
        texts = self._generate(trainer, scored_weights(trainer), self.options)
        if not trainer.is_main:
            return
        trainer.probe(self._probe, texts)
        if trainer.work_dir is not None:
            header = {"mode": "train", "task": trainer.task, "step": trainer.step}
            header |= {"epoch": trainer.epoch, "world_size": trainer.world_size}
            report = Report(value=texts, files=[], contents=[], gallery=False)
            folder = trainer.work_dir / _FOLDER / f"{_PREFIX}-{trainer.step}"
            write_step(folder, header, [{self._probe: report}], {}, add=True)

    def _generate(
        self, trainer: BaseTrainer, weights: dict[str, Any], options: dict[str, Any]
    ) -> list[str]:
        texts = []
        with trainer.evaluating(weights, seed=self.seed) as wrapped:
            model = model_with("generate", wrapped, self.name)
            # One at a time: a batch would need a padding token, and on the left.
            for prompt in self.prompts:
                result = model.generate(**self._encoded(trainer, prompt), **options)
                tokens = getattr(result, "sequences", result)
                rows = trainer.to_numpy(tokens[0] if isinstance(tokens, tuple) else tokens).tolist()
                texts += [self.tokenizer.decode(it, skip_special_tokens=True) for it in rows]
        return texts

    def _encoded(self, trainer: BaseTrainer, prompt: Any) -> dict[str, Any]:
        kind = _TENSOR_KINDS.get(trainer.backend, "np")
        if isinstance(prompt, str):
            inputs = self.tokenizer(prompt, return_tensors=kind)
        else:
            inputs = self.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=True, return_tensors=kind
            )
        return {
            name: it.to(trainer.device) if kind == "pt" else it
            for name, it in inputs.items()
            if name != "token_type_ids"  # which many tokenizers give, and few decoders take
        }


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(it, dict) for it in prompt)
