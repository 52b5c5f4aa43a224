"""Which of a run's checkpoints are the best, and which may go."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hookcore._checkpoint.manifest import Manifest, run_id
from hookcore._contracts.options import CheckpointPolicy, NotGiven


def _rankings(manifests: Mapping[int, Manifest]) -> list[list[int]]:
    """The steps whose scores compare, each list best first, and the newest score's list first."""
    scores: dict[Any, dict[int, float]] = {}
    for step in sorted(manifests, reverse=True):
        if score := manifests[step].get("score"):
            kind = score["metric"], score["mode"], score.get("data version", 0)
            sign = 1 if score["mode"] == "min" else -1
            scores.setdefault(kind, {})[step] = sign * score["value"]
    return [sorted(it, key=lambda step, it=it: (it[step], step)) for it in scores.values()]  # type: ignore[misc]


def best_first(manifests: Mapping[int, Manifest]) -> list[int]:
    """The steps that have a score, by the newest score's metric. The earlier wins a tie."""
    return next(iter(_rankings(manifests)), [])


def is_planned(manifest: Manifest) -> bool:
    """False for a checkpoint that only a pause, a signal, an error or a command has caused."""
    return bool(manifest.get("planned", True))


class Retention(NamedTuple):
    run: str
    keep: int | None
    keep_best: int
    is_given: bool
    """Whether this script has said `keep`."""
    rolls_back: bool

    @classmethod
    def of(cls, run: str, policy: CheckpointPolicy, newest: Manifest) -> "Retention":
        """What `policy` leaves open is as in the run's `newest` checkpoint."""
        own: tuple[Any, Any] = policy.keep, policy.keep_best
        keep, keep_best = (
            saved if isinstance(it, NotGiven) else it
            for it, saved in zip(own, newest.get("keep", own), strict=True)
        )
        return cls(run, keep, keep_best, not isinstance(policy.keep, NotGiven), policy.rolls_back)

    def surplus(self, manifests: Mapping[int, Manifest]) -> list[int]:
        """This run's steps that are neither among the `keep` newest nor the `keep_best` best.

        The best by an earlier metric, or on earlier validation data, stay too. So do those of
        formats 1 and 2, which do not say what was to be kept, unless `keep` is given.
        """
        if self.keep is None:
            return []
        own = {step: it for step, it in sorted(manifests.items()) if run_id(it) == self.run}
        counted = [step for step, it in own.items() if is_planned(it) or not self.rolls_back]
        kept = {*counted[-self.keep :], *list(own)[-1:]}
        kept.update(step for ranking in _rankings(own) for step in ranking[: self.keep_best])
        return [at for at, it in own.items() if at not in kept and (self.is_given or "keep" in it)]
