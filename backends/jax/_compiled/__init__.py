"""The user's functions and batches inside `jit`."""
