"""From Python 3.14 on, an annotation may name what is not there. This needs no framework."""

import sys

import pytest

from hookcore import Hook
from hookcore._config.signatures import signature_of
from hookcore._contracts.arguments import declared_arguments
from hookcore._hook import registration

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="They are evaluated at once.")


def test_a_loss_function_may_name_a_type_that_is_not_imported():
    def loss_fn(model: Absent, batch: Absent, train: bool) -> Absent: ...  # noqa: F821

    assert declared_arguments(loss_fn) == ("train",)


def test_so_may_a_hook():
    class Typed(Hook):
        def __init__(self, size: int | Absent = 1):  # noqa: F821
            super().__init__()

        def before_run(self, trainer: Absent): ...  # noqa: F821

    hook = Typed()
    assert list(registration.in_order(registration.listed([hook]))) == [hook]
    assert signature_of(Typed).options["size"].kinds == {"int", "Absent"}
