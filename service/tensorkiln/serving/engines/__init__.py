"""The engines of one API process: loading them, fitting them in memory, and surviving them."""
