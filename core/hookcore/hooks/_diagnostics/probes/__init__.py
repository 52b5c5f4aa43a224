"""Probes: values other than metrics, and their way to disk. Nothing here knows the trainer."""

from hookcore.hooks._diagnostics.probes.data import ProbeData

__all__ = ["ProbeData"]
