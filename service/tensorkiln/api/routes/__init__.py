"""The routes that FastAPI serves, a module for each group, and what they share."""
