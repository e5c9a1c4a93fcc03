"""From a model's name to a warm engine, and from many requests to few runs."""
