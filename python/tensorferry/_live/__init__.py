"""Live objects: one walk over what they hold, and the moving, hooking and auditing that use it."""
