"""What every layer may rely on: errors, options, and the protocols of a backend."""
