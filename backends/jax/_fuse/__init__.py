"""Several iterations as one compiled call."""
