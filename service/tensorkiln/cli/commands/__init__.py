"""A module for each command, with `add_flags(parser)` and `run(flags)`.

`run` returns the exit code, or None for success.
"""
