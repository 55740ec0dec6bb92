"""Regression models, outcome families and p-values."""
