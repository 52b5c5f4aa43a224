"""Training data: batches, loaders, and the position in them."""

import hookcore.engine  # noqa: F401  # the two packages use each other, and this order works
