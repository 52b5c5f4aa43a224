"""What an optax transformation holds and trains."""
