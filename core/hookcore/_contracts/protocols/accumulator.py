"""Another library that decides, in a loop of the user's, after which batch the optimizer steps."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class Accumulator(Protocol):
    batches: int
    """How many make an update."""
    ends_with_the_data: bool
    """Whether an epoch's last batch completes an update, however few there have been."""

    def states(self) -> dict[str, Any]:
        """What else a resume needs, by name, as for `register_state`."""

    def start_afresh(self) -> None:
        """Forget an update that an error has left unfinished."""

    def has_read_all(self) -> bool:
        """Whether the epoch's last batch has been read, though perhaps not yet used."""

    def expect(self, batches: int, *, is_last: bool) -> None:
        """The user's code is about to get so many. `is_last` if the epoch ends with them."""

    def is_complete(self) -> bool:
        """Whether the latest batch was the last of its update."""

    def was_skipped(self) -> bool:
        """Whether a loss scaler has left out the latest update."""

    def unscaled(self) -> AbstractContextManager[None]:
        """Inside, the gradients are free of any loss scale."""
