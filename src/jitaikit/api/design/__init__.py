"""Public design functions and their results."""
