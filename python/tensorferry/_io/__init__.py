"""Paths, URLs and file objects. Nothing here imports PyTorch."""
