"""Captures live objects as a checkpoint, and writes it now or in the background."""
