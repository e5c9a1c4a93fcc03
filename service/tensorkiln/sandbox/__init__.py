"""Runs a named entry point in a disposable, confined child process."""
