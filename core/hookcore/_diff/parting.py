"""What a comparison finds, and the walk through two logs that all comparisons share."""

from collections.abc import Iterator
from typing import NamedTuple

from hookcore._folder.logs import Row


class Parting(NamedTuple):
    step: int
    cause: str
    detail: str
    agreed_at: int | None = None
    """The last step before it that could be compared, if there is one."""

    def explanation(self) -> list[str]:
        earliest = 0 if self.agreed_at is None else self.agreed_at + 1
        if earliest >= self.step:
            return [self.detail]
        interval = (
            "They may differ from the start."
            if self.agreed_at is None
            else f"They agree at step {self.agreed_at}, so they part in the steps {earliest} "
            f"to {self.step}."
        )
        return [self.detail, f"{interval} FingerprintHook(every=1) finds the step and its cause."]


class Comparison(NamedTuple):
    partings: list[Parting]
    """The first is the answer. After another config comes where the numbers then part."""
    agreement: str = ""

    def lines(self) -> list[str]:
        if not self.partings:
            return [self.agreement]
        first, *later = self.partings
        lines = first.explanation()
        lines += [
            f"The numbers part at step {it.step}, in the {it.cause}. {it.detail}" for it in later
        ]
        return [f"step {first.step}: {first.cause}", *(f"  {it}" for it in lines)]


def side_by_side(one: Iterator[Row], other: Iterator[Row]) -> Iterator[tuple[Row, Row]]:
    """The rows of the steps that both have."""
    a, b = next(one, None), next(other, None)
    while a is not None and b is not None:
        first, second = a["step"], b["step"]
        if first == second:
            yield a, b
        a = next(one, None) if first <= second else a
        b = next(other, None) if second <= first else b
