"""For running hooks inside another trainer. See "Adding a host" in docs/architecture.md."""

from hookcore._contracts.host import Concern, Host
from hookcore.hosts._batches import length_of, without_padding
from hookcore.hosts._bridge import Bridge
from hookcore.hosts._patching import patched, require_names, restoring_attributes, wrapped
from hookcore.hosts._trainers import Trainers

__all__ = [
    "Bridge",
    "Concern",
    "Host",
    "Trainers",
    "length_of",
    "patched",
    "require_names",
    "restoring_attributes",
    "without_padding",
    "wrapped",
]
