"""What a loop that the user keeps may call where, and which hooks it cannot serve."""

from enum import Enum

from hookcore._contracts.errors import ConfigError, UnsupportedError
from hookcore._contracts.options import UpdateOptions
from hookcore._run.run import Run


class Place(Enum):
    """Where a driven run is."""

    OUTSIDE = 0
    BETWEEN_ITERATIONS = 1
    ITERATION = 2
    PASS = 3
    BATCH_OF_PASS = 4

    def unfinished(self) -> str | None:
        """The call that must come before the next iteration of training."""
        if self in (Place.ITERATION, Place.BATCH_OF_PASS):
            return "end_iter"
        return "end_pass" if self is Place.PASS else None

    def check_between_iterations(self, call: str) -> None:
        if self is Place.BETWEEN_ITERATIONS:
            return
        if self is Place.OUTSIDE:
            raise ConfigError(f"{call}() works only inside `with trainer.drive(...) as run:`.")
        raise ConfigError(f"Call {self.unfinished()}() before {call}().")


def refuse_what_cannot_work(run: Run, shows_gradients: bool, has_no_folder: bool) -> None:
    if (takers := run.hooks.takers("before_update")) and not shows_gradients:
        if host := run.state.hosting.host:
            raise UnsupportedError(
                f"{takers[0].name}.before_update cannot run: {host.name} shows no gradients."
            )
        error = UnsupportedError(
            "before_update cannot run in a loop that makes its own updates. Use Trainer.fit."
        )
        fix = "A loop of your own can call run.before_update(), with drive(before_update=True)."
        error.add_note(f"The hook {takers[0].name} overrides it. {fix}")
        raise error
    if has_no_folder and (takers := run.hooks.takers("before_checkpoint")):
        raise UnsupportedError(
            f"{takers[0].name}.before_checkpoint cannot run in a loop that keeps its own "
            "checkpoints. Write the files in after_checkpoint."
        )
    options = run.state.optimizers.options
    windows = UpdateOptions(options.accumulate, global_batch=options.global_batch)
    if options != (windows if run.state.data.feed else UpdateOptions()):
        raise UnsupportedError(
            "BackwardHook's options cannot apply in a loop that makes its own updates, except "
            "accumulate with train_data. Do that work in your step, or use Trainer.fit."
        )
