"""One `Trainer` for each framework: `hookcore.backends.torch`, `.paddle` and `.jax`."""
