"""Moves, hooks and audits live Python objects. All three start from one walk over what the objects hold."""
