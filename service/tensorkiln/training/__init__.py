"""A training optimizer's state, in one form for all formats."""
