"""modelscope's hooks and configurations: `from hookcore.compat.modelscope import Hook`."""

from hookcore import Priority
from hookcore.compat.modelscope._hook import HOOKS, Hook, TrainerStages
from hookcore.compat.modelscope._load import load_hooks

__all__ = ["HOOKS", "Hook", "Priority", "TrainerStages", "load_hooks"]
