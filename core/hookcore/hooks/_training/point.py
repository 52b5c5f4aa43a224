"""An option that names a place in a run: so many iterations, or epochs."""

from hookcore import BaseTrainer, ConfigError, Every


def point(what: str, value: int | str | Every) -> Every | None:
    """None is the run's start."""
    if not isinstance(value, bool) and str(value).split()[:1] == ["0"]:
        return None
    try:
        found = Every(value)
    except ConfigError:
        found = None
    if found is None or found.unit == "second":
        raise ConfigError(
            f'{what} must be a number of iterations, or a text such as "2 epochs", not {value!r}.'
        )
    return found


def has_passed(place: Every | None, trainer: BaseTrainer, *, ends_epoch: bool = False) -> bool:
    """`ends_epoch` counts the present epoch, which the trainer does only after its end."""
    if place is None:
        return True
    epochs = trainer.finished_epochs + ends_epoch
    return (epochs if place.unit == "epoch" else trainer.step) >= place.n
