"""Rival servers of the tiny MLP. Each module runs in its own venv, never in the project's."""
