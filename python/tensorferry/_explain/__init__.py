"""Names the tensor behind an "Expected all tensors to be on the same device"."""
