"""Where hookcore's lines go: to the program's own logging if it has any, or else to stderr.

Importing Paddle or orbax puts a handler on the root logger, which is no sign that the program has
set up logging. It stays there for everyone else's lines, and hookcore's go past it.
"""

import functools
import logging
import sys

from hookcore._contracts.errors import printable

_PADDLE_FORMAT = "[%(asctime)-15s] [%(levelname)8s] %(filename)s:%(lineno)s - %(message)s"

_log = logging.getLogger("hookcore")


def print_lines() -> None:
    """From now on, print hookcore's lines whenever the program has no handler for them."""
    _log.addHandler(_CONSOLE)
    _log.addFilter(_as_text)
    filter_framework_handlers()


def _as_text(record: logging.LogRecord) -> bool:
    """A line may hold a user's text, such as a metric's name."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    return True


def filter_framework_handlers() -> list[logging.Handler]:
    """Returns the root logger's other handlers, which are the program's own."""
    return [it for it in logging.root.handlers if not _claim(it, it.formatter)]


@functools.lru_cache  # the first answer stands, whatever is imported later
def _claim(handler: logging.Handler, formatter: logging.Formatter | None) -> bool:
    """Put a filter on `handler` if a framework made it. A new formatter makes it the program's."""
    layout = getattr(formatter, "_fmt", None)  # logging has no public way to ask
    # For orbax, absl calls a bare `basicConfig()`. A program's own call has a level or a format.
    is_bare = layout == logging.BASIC_FORMAT and logging.root.level == logging.WARNING
    if layout != _PADDLE_FORMAT and not (is_bare and "orbax.checkpoint" in sys.modules):
        return False
    # By name, since a progress bar may have wrapped the stream.
    if getattr(vars(handler).get("stream"), "name", None) != getattr(sys.stderr, "name", None):
        return False

    def passes(record: logging.LogRecord) -> bool:
        if handler.formatter is not formatter:
            return True
        package = record.name.partition(".")[0]
        if package == "hookcore":
            return _CONSOLE not in _log.handlers
        if is_bare or package not in ("absl", "jax") or logging.getLogger(package).level:
            return True
        # Paddle also lowers the root's level, which turns on INFO lines that nobody asked for.
        return not record.levelno == logging.root.level == logging.INFO

    handler.addFilter(passes)
    return True


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # This runs before the root's handlers, and so in time for one that has only just come.
        on_root = filter_framework_handlers()
        if len(_log.handlers) > 1 or (_log.propagate and on_root) or sys.stderr is None:
            return
        try:
            if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
                tqdm.write(self.format(record), file=sys.stderr)  # above any bar
            else:
                sys.stderr.write(f"{self.format(record)}\n")
        except (OSError, ValueError):  # a closed terminal must not end the run
            self.handleError(record)


_CONSOLE = _Console()
