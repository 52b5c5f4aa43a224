"""`check_hook` tells a hook that resumes from one that does not."""

from pathlib import Path

from hookcore import BaseTrainer, Hook
from hookcore.conformance._check_hook import check_hook
from hookcore.conformance._expect import raises
from hookcore.conformance._fixtures import Saves
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario


class _Forgetful(Saves, Hook):
    saved: tuple[str, ...] = ("total",)

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self.total, self.count = self.total + trainer.outputs["loss"], self.count + 1


class _Mindful(_Forgetful):
    saved = ("total", "count")


@scenario
def passes_a_correct_hook(kit: Kit, folder: Path) -> None:
    check_hook(_Mindful, kit)


@scenario
def names_the_attribute_and_the_step(kit: Kit, folder: Path) -> None:
    with raises(
        AssertionError, "part at step 2, in after_train_iter", r"Not restored: self\.count\."
    ):
        check_hook(_Forgetful, kit)
