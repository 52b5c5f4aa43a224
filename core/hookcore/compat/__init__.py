"""Dialects, in which another system's hooks run with only their imports changed.

They are `hookcore.compat.cpu`, `hookcore.compat.modelscope` and `hookcore.compat.scepter`.
"""

from hookcore.compat._handover import forward_only, provide

__all__ = ["forward_only", "provide"]
