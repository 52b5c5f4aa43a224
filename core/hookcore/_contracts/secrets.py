"""Telling secrets from settings: by whole words of a name, and by the form of a text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
_SHORTEST = 4
"""A shorter value would also be found in any word or number of a text."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORDS = ("password", "passwords", "passwd", "pwd", "passphrase")
_ANYWHERE = re.compile(
    r"\b(\w*(password|passwd|secret)s?|pwd|passphrase|passcode|credentials?|creds|cookies?"
    r"|authorization|auth headers?|bearer|webhook|dsn|connection string"
    r"|(api|access|auth|private|secret|license|account|session|signing|encryption|client|service"
    r"|subscription|ssh|app|master) ?(key|token)s?"
    r"|(hf|hub|huggingface|wandb|openai|anthropic|github|gh|aws|comet|kaggle|db|smtp) ?"
    r"(key|token|pass))\b|\b(auth|sas|jwt|pat)$"
)
_OF_A_TOKENIZER = re.compile(
    r"\b(eos|bos|eot|eod|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|blank|image"
    r"|video|audio|placeholder|initializer|instance|prefix|suffix|delimiter|first|last|next|per)"
    r" token$"
)
_IF_DRAWN = frozenset(["key", "keys", "token", "tokens", "pass", "auth", "oauth"])
_LOOKS_DRAWN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=_-]{20,}")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20}")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|.{0,2}", re.DOTALL)
_SWITCH = re.compile(r"true|false|none|enabled|disabled", re.IGNORECASE)

_ISSUED = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
    r"|(?<=\bBearer )\S+|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|(?<=api\.telegram\.org/bot)[^\s/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(-----END [A-Z ]*-----)?"
)
# Up to the last @, since a secret key may hold / and @. A port and a path are no password.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)\S{1,500}@")
_URL_USER = re.compile(r"(?<=://)[^\s/:@]+(?=@)")
# A signed URL's dates are renewed with its signature.
_SIGNED_QUERY = re.compile(r"\?(?=\S{0,2000}?(?<![a-z])(sig|signature)=)\S+", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"((?<![\w-])[\w-]{1,64}=|(?<!\S)--[\w-]{1,64} )(?!-)([^\s&;=]+=*)")
# As in a header, or in YAML or INI. In a sentence, the next word has no digit.
_LINE = re.compile(
    r"((?<![\w-])[\w-]{1,64}(?:: | = ))((?:Basic |Token )?['\"]?)"
    r"((?=[^\s'\"]{0,200}\d)[^\s'\"]{8,})"
)
# As `repr` and JSON write a keyword argument, a dict's item, and an option in a list of arguments.
_QUOTED = re.compile(
    r"""((?<![\w-])[\w-]{1,64}(?:=|['"]: ?)|['"]--[\w-]{1,64}['"], )"""
    r"""(['"])(?!--)((?:\\.|(?!\2)[^\\\n]){1,2000})\2"""
)


def is_secret(name: object, value: object) -> bool:
    """Whether a setting of this name and value is a secret as a whole."""
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    words = " ".join(_WORD.findall(name)).lower()
    last = words.rpartition(" ")[2]
    if isinstance(value, int | float):
        return last in _PASSWORDS
    if _ANYWHERE.search(words):
        return True
    if not isinstance(value, str):
        return False
    if last == "token":
        return not (_OF_A_TOKENIZER.search(words) or _SPECIAL_TOKEN.fullmatch(value))
    if words == "pass" or last == "pw":
        return True
    is_named = last in ("key", "pass") or (
        not _IF_DRAWN.isdisjoint(words.split()) and bool(_UNBROKEN.search(value))
    )
    return is_named and bool(_LOOKS_DRAWN.fullmatch(value))


def without_secrets(value: Any, name: object = None) -> Any:
    """Replace each secret in a string or in plain data with `***`. `name` is the value's key."""
    if is_secret(name, value):
        return MASK
    if isinstance(value, Mapping):
        return {without_secrets(k): without_secrets(it, _name(value, k)) for k, it in value.items()}
    if type(value) in (list, tuple) and value and all(map(_is_pair, value)):  # such as headers
        return type(value)(
            type(it)([_masked_text(it[0]), without_secrets(it[1], it[0])]) for it in value
        )
    if type(value) in (list, tuple):  # in a command line, a value follows its option
        options = [it if isinstance(it, str) and it.startswith("--") else name for it in value]
        names = [name, *(None if "=" in str(it) else it for it in options)]
        return type(value)(map(without_secrets, value, names))
    return _masked_text(value) if isinstance(value, str) else value


def _name(settings: Mapping[Any, Any], key: object) -> object:
    """Kubernetes and others write a variable as {"name": ..., "value": ...}."""
    return settings.get("name", key) if key == "value" else key


def _is_pair(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) == 2 and isinstance(value[0], str)


def has_secret(name: object, value: object) -> bool:
    return is_secret(name, value) or (isinstance(value, str) and _masked_text(value) != value)


def secrets_in(data: Any) -> frozenset[str]:
    """What `without_secrets` takes out of JSON's data, also as `repr` would spell it."""
    found = {it for it in _taken_out(data, without_secrets(data)) if len(it) >= _SHORTEST}
    return frozenset(found | {repr(it)[1:-1] for it in found})


def without_these(text: str, secrets: Iterable[str]) -> str:
    """Mask `secrets` and those of the environment too, for a message may quote one with nothing
    that marks it as such."""
    variables = {k: it for k, it in os.environ.items() if k != "PWD" and not _SWITCH.fullmatch(it)}
    for it in sorted({*secrets, *secrets_in(variables)}, key=len, reverse=True):
        text = text.replace(it, MASK)
    return _masked_text(text)


def _taken_out(given: Any, masked: Any) -> Iterator[str]:
    if isinstance(given, dict):
        for key, it in given.items():
            own = MASK if masked == MASK else without_secrets(it, _name(given, key))
            yield from _taken_out(it, own)
    elif isinstance(given, list):
        for at, it in enumerate(given):
            yield from _taken_out(it, MASK if masked == MASK else masked[at])
    elif isinstance(masked, str) and not (given is None or isinstance(given, bool)):
        around = masked != given and "(.+?)".join(map(re.escape, masked.split(MASK)))
        if around and (match := re.fullmatch(around, str(given), re.DOTALL)):
            yield from match.groups()


def _masked_text(text: str) -> str:
    text = _URL_PASSWORD.sub(rf"\1{MASK}@", _SIGNED_QUERY.sub(f"?{MASK}", text))
    text = _URL_USER.sub(lambda it: MASK if _LOOKS_DRAWN.fullmatch(it[0]) else it[0], text)
    text = _QUOTED.sub(lambda it: f"{it[1]}{it[2]}{without_secrets(it[3], it[1])}{it[2]}", text)
    text = _ASSIGNMENT.sub(lambda it: it[1] + MASK if is_secret(it[1], it[2]) else it[0], text)
    text = _LINE.sub(lambda it: it[1] + it[2] + MASK if is_secret(it[1], it[3]) else it[0], text)
    return _ISSUED.sub(MASK, text)
