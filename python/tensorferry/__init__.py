"""See and change the devices in PyTorch checkpoints."""
