"""What `fit` returns."""

from hookcore._contracts.errors import suggest


class History(dict[str, list[float]]):
    """Each metric's values: one for each evaluation, or one mean for each training epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[str, list[int]] = {}
        """For each metric, the step at which each of its values was taken."""

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.setdefault(name, []).append(value)
            self.steps.setdefault(name, []).append(step)

    def __missing__(self, name: str) -> list[float]:
        known = ", ".join(self) or "none"
        raise KeyError(f"The history has no {name!r}; it has: {known}.{suggest(str(name), self)}")
