"""Training data: batches, loaders, and the position in them."""
