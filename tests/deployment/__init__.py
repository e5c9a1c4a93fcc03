"""Checks of what is shipped. They are slow or need programs, so each has its make target."""
