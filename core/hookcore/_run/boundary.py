"""Between two iterations the ranks agree on what hooks and signals have asked for. Then the run
rolls back, evaluates, saves and stops, in that order."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from hookcore._run.checkups import Checkups
from hookcore._run.session import Session
from hookcore._run.signals import exception_for
from hookcore._state.metrics import MOST_UNREAD
from hookcore._state.run_state import RunState


class Boundary:
    def __init__(
        self,
        state: RunState,
        session: Session,
        evaluate: Callable[[], object] | None,
        *,
        owns_loop: bool = True,
    ) -> None:
        self._state, self._session, self._evaluation = state, session, evaluate
        self._progress, self._requests = state.progress, state.requests
        self._signal = 0
        self._checkups = Checkups(state, owns_loop=owns_loop, compares_ranks=not session.is_hosted)
        self.rollbacks = 0

    def serve(self, *, is_last: bool = False) -> bool:
        """True if the run is over."""
        state, session, requests = self._state, self._session, self._requests
        requests.attention = state.engine.ranks.world_size > 1  # they agree after every iteration
        state.pace.meet()
        session.make_requests()
        self._agree()
        if requests.rollback_before is not None:
            session.roll_back(requests.rollback_before)
            self.rollbacks += 1
            return self.serve(is_last=is_last)
        if requests.metrics or len(state.metrics.unread) >= MOST_UNREAD:
            requests.metrics = False
            state.metrics.read()
        at_limit, started = is_last or self._is_at_limit(), perf_counter()
        is_finished = at_limit or (requests.stop_reason and not requests.is_paused)
        if requests.evaluation or (is_finished and self._progress.step):
            self._evaluate()
            if requests.rollback_before is not None:
                return self.serve(is_last=is_last)
        if at_limit and requests.is_paused:  # nothing is left for a later call
            requests.stop_reason, requests.is_paused = None, False
        ending = at_limit or requests.stop_reason is not None
        if requests.checkpoint or ((ending or self._signal) and session.has_unsaved_work()):
            session.save(is_last=ending)
            self._agree()
        if ending:  # after_checkpoint may still ask for something
            session.wait()
            self._agree()
        self._progress.clock.paused_seconds += perf_counter() - started
        if state.engine.ranks.world_size > 1:
            state.pace.compare(is_ending=ending or bool(self._signal))
        if self._signal:
            session.wait()
            raise exception_for(self._signal)
        if requests.rollback_before is not None or (requests.stop_reason and not ending):
            return self.serve(is_last=is_last)
        self._checkups.after_boundary(is_ending=ending)
        state.pace.go_on_alone()
        return ending

    def _agree(self) -> None:
        saver, progress = self._session.saver, self._progress
        writing = saver.status() if saver else (False, False)
        signal, progress.agreed_time, busy, failed = self._requests.agree(
            self._state.engine.ranks,
            [self._requests.signal, progress.clock.now(), *writing],
        )
        self._signal = int(signal)
        if self._requests.rollback_before is None and saver and saver.poll(busy > 0, failed > 0):
            self._agree()  # after_checkpoint has run, and may have asked for more

    def _is_at_limit(self) -> bool:
        progress = self._progress
        if progress.max_epochs is not None and progress.finished_epochs >= progress.max_epochs:
            return True
        # An epoch whose last iteration is also the run's last still gets its end.
        return progress.is_at_max_iters() and not (
            progress.in_epoch and self._state.is_epoch_exhausted()
        )

    def _evaluate(self) -> None:
        progress = self._progress
        if self._evaluation is not None and progress.evaluated_step != progress.step:
            self._state.metrics.read()
            with self._session.evaluating():
                self._evaluation()
            self._agree()
        self._requests.evaluation = False
        self._session.control.evaluated()
