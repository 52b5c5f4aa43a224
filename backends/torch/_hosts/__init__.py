"""What the hosts of PyTorch models share."""
