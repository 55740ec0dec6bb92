"""The study file, its variables and its algorithm."""
