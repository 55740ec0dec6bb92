"""Fitting of a testbed to a trial log, given a causal graph."""
