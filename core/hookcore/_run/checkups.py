"""Early looks for a run that goes wrong in silence: ranks that drift, a scheduler left idle."""

from hookcore._contracts.errors import ConfigError, warn
from hookcore._state.metrics import MOST_UNREAD
from hookcore._state.optimizers import MAIN
from hookcore._state.run_state import RunState


class Checkups:
    def __init__(self, state: RunState, *, owns_loop: bool, compares_ranks: bool) -> None:
        """Unless hookcore `owns_loop`, the user may step a scheduler at any time."""
        self._state, self._progress, self._owns_loop = state, state.progress, owns_loop
        self._compares_ranks = compares_ranks and state.engine.ranks.world_size > 1
        self._first: tuple[int, int] | None = None
        self._next_comparison = 1
        self._has_seen_zero = self._has_seen_schedulers = False

    def after_boundary(self, *, is_ending: bool) -> None:
        progress = self._progress
        first_step, first_epoch = self._first = self._first or (
            progress.step,
            progress.finished_epochs,
        )
        steps = progress.step - first_step
        if self._compares_ranks and steps > 0 and (is_ending or steps >= self._next_comparison):
            self._next_comparison = 2 * steps  # ever less often, so that it costs nothing
            self._state.weights.compare_ranks()
        is_due = is_ending or not progress.in_epoch or progress.step % MOST_UNREAD == 0
        is_ours = not (self._state.phase.is_trial or self._state.optimizers.are_the_hosts)
        if is_due and steps >= 2 and is_ours:
            self._look_at_the_rates(first_step, progress.finished_epochs - first_epoch, is_ending)

    def _look_at_the_rates(self, first_step: int, epochs: int, is_ending: bool) -> None:
        optimizers = self._state.optimizers
        at_zero = [] if self._has_seen_zero else optimizers.at_zero(first_step)
        # One that is stepped by the epoch has had its turn by then.
        has_had_a_turn = not self._has_seen_schedulers and epochs >= 2 - is_ending
        self._has_seen_schedulers |= has_had_a_turn
        self._has_seen_zero |= bool(at_zero)
        for name in optimizers.steps if has_had_a_turn else at_zero:
            if idle := optimizers.idle_scheduler(name):
                rate = "stays at 0" if name in at_zero else "has not changed"
                message = (
                    f"Nothing steps the scheduler {idle} that was built for the optimizer, so the "
                    f"learning rate {rate}. Give it to LrHook(scheduler=...), with "
                    'by="manual" if you step it yourself.'
                )
                # After one epoch, the script may be about to step it between two calls of fit.
                if self._owns_loop and (epochs >= 2 or name in at_zero):
                    raise ConfigError(message)
                return warn(message)
        for name in at_zero:
            warn(
                f"The {'' if name == MAIN else name + '/'}learning rate stays at 0, so nothing is "
                "learnt. Check the schedule's length."
            )
