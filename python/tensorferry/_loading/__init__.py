"""Builds live objects from a checkpoint, or fills those of a module."""
