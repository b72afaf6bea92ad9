"""Implements `ferry run`, and the same powers for pytest and IPython.

The command puts its options into an environment variable and becomes a plain `python`, so a program's
arguments, `__main__`, streams, signals and exit status are Python's own. Each Python process that starts with
that variable, which includes every child, calls `startup.start` from the installed tensorferry.pth. The work
is put off until the process imports torch.
"""
