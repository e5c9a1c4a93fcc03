"""Readers of uploads, in a package for each family of formats. They run in the confined child."""
