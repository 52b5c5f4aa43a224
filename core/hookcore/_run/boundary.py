"""Between two iterations the ranks agree on what hooks and signals have asked for. Then the run
rolls back, evaluates, saves and stops, in that order."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from hookcore._contracts.errors import warn
from hookcore._run.session import Session
from hookcore._run.signals import exception_for
from hookcore._state.metrics import MOST_UNREAD
from hookcore._state.run_state import RunState


class Boundary:
    def __init__(
        self, state: RunState, session: Session, evaluate: Callable[[], object] | None
    ) -> None:
        self._state, self._session, self._evaluation = state, session, evaluate
        self._progress, self._requests = state.progress, state.requests
        self._signal = 0
        self._first_step: int | None = None
        self._has_doubted = self._has_seen_schedulers = False
        self.rollbacks = 0

    def serve(self, *, is_last: bool = False) -> bool:
        """True if the run is over."""
        state, session, requests = self._state, self._session, self._requests
        requests.attention = state.engine.ranks.world_size > 1  # they agree after every iteration
        session.make_requests()
        self._agree()
        if requests.rollback_before is not None:
            session.roll_back(requests.rollback_before)
            self.rollbacks += 1
            return self.serve(is_last=is_last)
        if len(state.metrics.unread) >= MOST_UNREAD:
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
        if self._signal:
            session.wait()
            raise exception_for(self._signal)
        if requests.rollback_before is not None or (requests.stop_reason and not ending):
            return self.serve(is_last=is_last)
        self._look_at_the_rate(is_ending=ending)
        return ending

    def _look_at_the_rate(self, *, is_ending: bool) -> None:
        progress = self._progress
        if self._first_step is None:
            self._first_step = progress.step
        is_due = is_ending or not progress.in_epoch or progress.step % MOST_UNREAD == 0
        if (
            self._has_doubted
            or self._state.phase.is_trial
            or not is_due
            or progress.step < self._first_step + 2
        ):
            return
        # One that is stepped by the epoch has had its turn by then.
        of_schedulers = not self._has_seen_schedulers and progress.finished_epochs >= 2 - is_ending
        self._has_seen_schedulers |= of_schedulers
        for doubt in self._state.optimizers.doubts(self._first_step, of_schedulers=of_schedulers):
            self._has_doubted = True
            warn(doubt)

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
