"""Finds the tensor that caused an "Expected all tensors to be on the same device" error."""
