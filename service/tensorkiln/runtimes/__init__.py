"""Engines: the things that run a model."""
