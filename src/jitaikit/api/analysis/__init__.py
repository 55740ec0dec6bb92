"""Public analysis functions and their results."""
