"""Logged and simulated environments in which the loop runs an algorithm."""
