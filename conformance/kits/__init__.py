"""The kits of the built-in backends. Each is imported only by its name."""
