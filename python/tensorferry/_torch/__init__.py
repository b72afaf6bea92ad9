"""What the package needs from PyTorch: its private names, its devices and copies to and from them."""
