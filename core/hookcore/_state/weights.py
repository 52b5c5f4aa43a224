"""The model's weights, and those that stand in for them during one pass."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from hookcore._contracts.errors import ConfigError, abridge
from hookcore._contracts.protocols import Engine
from hookcore._contracts.refusals import check_same_tensors
from hookcore._state.digests import digests_of
from hookcore._state.frozen import LeftOut
from hookcore._state.registry import Misfit


class Parameter(NamedTuple):
    """The description of one parameter, from `trainer.parameters()`."""

    shape: tuple[int, ...]
    dtype: Any
    trainable: bool
    saved: bool
    """False while `CheckpointHook(save_frozen=False)` leaves it out of checkpoints."""


class _Loan(NamedTuple):
    """What one pass must leave in the model."""

    own: dict[str, Any]
    lenders: list[str | None]


class ModelWeights:
    def __init__(self, engine: Engine, *, may_drift: bool) -> None:
        self._weights, self._tensors = engine.weights, engine.tensors
        self._ranks, self._may_drift = engine.ranks, may_drift
        self._loans: list[_Loan] = []
        self._first_shapes: dict[str, list[int]] | None = None
        self._left: dict[str, int] | None = None
        self._not_saved: Collection[str] = ()
        self._reshaped: Collection[str] = ()
        self.left_out = LeftOut(engine)
        self.version, self.is_watched = 0, False
        self._norms_left: dict[str, tuple[float, object]] = {}

    def begin_run(self, *, leaves_out: bool) -> None:
        self._first_shapes = self._first_shapes or self._shapes()
        self.left_out.begin(leaves_out=leaves_out)

    @property
    def is_lent(self) -> bool:
        return bool(self._loans)

    def parameters(self) -> dict[str, Parameter]:
        tensors, aliases = self._weights.tensors(), self._weights.aliases()
        left_out = self.left_out.names()
        return {
            name: Parameter(
                tuple(tensors[name].shape),
                tensors[name].dtype,
                flag,
                name not in left_out,
            )
            for name, flag in self._weights.trainable().items()
            if name not in aliases
        }

    def as_trained(self) -> AbstractContextManager[None]:
        """A layer may fold one weight into another while it is evaluated."""
        return self._weights.as_in_training() if self._loans else nullcontext()

    def copy(self, names: Collection[str] | None = None) -> dict[str, Any]:
        with self.as_trained():
            tensors = self._weights.tensors()
            return {
                it: self._tensors.clone(tensors[it])
                for it in tensors
                if names is None or it in names
            }

    def overwrite(self, weights: Mapping[str, Any]) -> None:
        with self.as_trained():
            self.left_out.before_changing(weights)
            self._load(weights)
            self.left_out.overwritten(weights)
        self.version, self._norms_left = self.version + 1, {}
        for loan in self._loans:
            loan.own.update(self.copy(weights))

    def stand_in(self, weights: Mapping[str, Any], lenders: list[str | None]) -> None:
        if not self._loans:
            raise ConfigError("evaluate_with belongs in before_val_epoch or before_predict_epoch.")
        loan = self._loans[-1]
        with self.as_trained():
            loan.own.update(self.copy(weights.keys() - loan.own.keys()))
            self._load(weights)
        loan.lenders.extend(lenders)

    def lender(self) -> dict[str, str | None]:
        """For a score: whose weights have earned it, if they are not the model's own."""
        lenders = [it for loan in self._loans for it in loan.lenders]
        return {"weights of": lenders[-1]} if lenders else {}

    @contextmanager
    def for_one_pass(self) -> Iterator[None]:
        """Afterwards, undo what `stand_in` has done inside, and keep what `overwrite` has."""
        self._loans.append(loan := _Loan({}, []))
        try:
            yield
        finally:
            self._loans.pop()
            if loan.own:
                with self._weights.as_in_training():
                    self._weights.load(loan.own)

    def _load(self, weights: Mapping[str, Any]) -> None:
        message = "These weights do not fit the model"
        check_same_tensors(weights, self._weights.tensors(), ConfigError, message, partial=True)
        self._weights.load(weights)

    def compare_ranks(self) -> None:
        """Raise on all ranks if their parameters differ."""
        if self._ranks.world_size == 1 or self._may_drift:
            return
        parameters = self._weights.parameter_names()
        saved = {name: it for name, it in self.state_dict().items() if name in parameters}
        first, *others = self._ranks.all_gather(self._tensors.norms(list(saved.values())))
        apart = {
            name
            for theirs in others
            for name, one, other in zip(saved, first, theirs, strict=False)
            if abs(one - other) > 1e-6 * one
        }
        if apart:
            raise ConfigError(
                f"The ranks' weights differ ({abridge(apart)}). A custom step must average its "
                "gradients, and a hook must do the same on every rank. If they are meant to "
                "differ, pass Trainer(local_sgd=True)."
            )

    # Between two calls of fit

    def mark(self, *, has_failed: bool) -> None:
        """After a failure, statistics that a stray forward pass moves must not pass for an edit."""
        self._left = None
        with suppress(Exception) if has_failed else nullcontext():  # the device may be lost
            names = self._weights.parameter_names() if has_failed else self._weights.tensors()
            self._left = self._digests(names)

    def has_changed_since_mark(self) -> bool:
        return self._left is not None and self._left != self._digests(self._left)

    def _digests(self, names: Collection[str]) -> dict[str, int]:
        with self._weights.as_in_training():
            named = {name: it for name, it in self._weights.tensors().items() if name in names}
            return digests_of(named, self._tensors)

    def note_norms(self, *, has_failed: bool) -> None:
        """If a hook watches `version`. Unlike digests, norms outlast a move or a cast."""
        self._norms_left = {}
        if self.is_watched and not (has_failed and self._ranks.world_size > 1):
            with suppress(Exception) if has_failed else nullcontext():
                trainable = self._weights.trainable()
                self._norms_left = self._norms([it for it in trainable if trainable[it]])

    def notice_edits(self) -> None:
        """Raise `version` if the script has changed the parameters that `fit` has left."""
        if not self._norms_left or any(it.own for it in self._loans):
            return
        now = self._norms(self._norms_left)
        for name, (before, form) in self._norms_left.items():
            norm, own_form = now.get(name, (math.inf, None))
            if abs(norm - before) > (1e-5 if form == own_form else 2e-2) * before:
                self.version, self._norms_left = self.version + 1, {}
                return

    def _norms(self, names: Collection[str]) -> dict[str, tuple[float, object]]:
        with self._weights.as_in_training():
            tensors = self._weights.tensors()
            named = {name: tensors[name] for name in names if name in tensors}
            forms = [(it.dtype, self._tensors.placement(it)) for it in named.values()]
            norms = self._tensors.norms(list(named.values()))
        return dict(zip(named, zip(norms, forms, strict=True), strict=True))

    # A set of tensors that changes during training

    def reshaped(self) -> dict[str, list[str]]:
        """The tensors that have come, gone or changed their shape since training began."""
        first, now = self._first_shapes or {}, self._shapes()
        names = [name for name in first | now if first.get(name) != now.get(name)]
        parameters = self._weights.parameter_names() if names else set()
        return {"names": names, "parameters": [it for it in names if it in parameters]}

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(it.shape) for name, it in self._weights.tensors().items()}

    def conform(self, saved: Mapping[str, Any], reshaped: dict[str, list[str]]) -> list[str]:
        """Make, resize or remove buffers as the saved run had. Return what that cannot mend."""
        now = self._shapes()
        odd = [
            it
            for it in dict.fromkeys([*reshaped["names"], *self.reshaped()["names"]])
            if now.get(it) != (list(saved[it].shape) if it in saved else None)
            and (it in saved or it not in self.left_out.checksums)
        ]
        if odd and {*reshaped["parameters"], *self._weights.parameter_names()}.intersection(odd):
            return odd
        for name in odd:
            self._weights.replace_buffer(name, saved.get(name))
        return []

    def load_fitting(self, saved: Mapping[str, Any]) -> None:
        now = self._shapes()
        self._weights.load({k: it for k, it in saved.items() if now.get(k) == list(it.shape)})

    def state_dict(self) -> dict[str, Any]:
        left_out = self.left_out.checksums
        return {name: it for name, it in self._weights.tensors().items() if name not in left_out}

    def expect(self, left_out: Collection[str], reshaped: Collection[str]) -> None:
        """What the weights that are about to be checked lack, and what training had changed."""
        self._not_saved, self._reshaped = left_out, reshaped

    def check_state(self, saved: Mapping[str, Any]) -> None:
        ours = {k: it for k, it in self._weights.tensors().items() if k not in self._not_saved}
        message = "holds another model's weights"
        if self._reshaped:
            message = (
                "is of a run that changed its model's parameters while it trained. A hook must "
                "make the same change again in after_resume; then their values are restored"
            )
        check_same_tensors(self.without_extra_state(saved), ours, Misfit, message)

    def without_extra_state(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Format 2 has the RNG counts of nnx modules in a list or dict among the weights."""
        others = saved.keys() - self._weights.tensors().keys()
        extra = others & self._weights.extra_state().keys() if others else ()
        return {name: it for name, it in saved.items() if name not in extra}

    def load_state_dict(self, saved: dict[str, Any]) -> list[str]:
        current = self._weights.tensors()
        recast = [name for name, it in saved.items() if it.dtype != current.get(name, it).dtype]
        del current  # a backend may free each as it is replaced
        self._weights.load(saved)
        return [f"the data type of {abridge(recast)} has changed"] if recast else []
