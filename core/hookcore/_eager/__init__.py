"""What PyTorch and Paddle share: models that own their tensors, and run op by op."""
