"""Codecs between request bytes and arrays."""
