"""scepter's hooks and configurations: `from hookcore.compat.scepter import HOOKS, Hook`."""

from hookcore._probes import ProbeData
from hookcore.compat.scepter._config import Config, dict_to_yaml
from hookcore.compat.scepter._files import FS
from hookcore.compat.scepter._hook import HOOKS, Hook
from hookcore.compat.scepter._load import load_hooks
from hookcore.compat.scepter._ranks import barrier, we

__all__ = [
    "FS",
    "HOOKS",
    "Config",
    "Hook",
    "ProbeData",
    "barrier",
    "dict_to_yaml",
    "load_hooks",
    "we",
]
