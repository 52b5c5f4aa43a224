"""What the parsers of all formats refuse, and in which words."""

from hookcore._contracts.errors import ConfigError

DEEPEST = 32
TOO_DEEP = f"It is nested more than {DEEPEST} levels deep. Flatten it."
NO_BREAK_SPACES = "Replace the no-break spaces (U+00A0) with plain ones."

_HINTS = {  # what a parser stumbles over without naming it
    "```": "Remove the ``` lines that were pasted with it.",
    "\xa0": NO_BREAK_SPACES,
    "\ufeff": "Remove the byte-order mark (U+FEFF) inside the text.",
    "\0": "Remove the NUL characters.",
    "\x1a": "Remove the Ctrl-Z character.",
}


def invalid(kind: str, text: str, problem: str, hint: str = "") -> ConfigError:
    """The error for a `text` that its parser refuses, with the likely fixes."""
    hints = "".join(f" {fix}" for sign, fix in _HINTS.items() if sign in text)
    return ConfigError(f"It is not valid {kind}: {problem.rstrip('.')}.{hint}{hints}")


def duplicate(key: str) -> str:
    return f"The key {key!r} is a duplicate: it is given twice. Remove one."
