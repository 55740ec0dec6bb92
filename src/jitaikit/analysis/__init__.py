"""Analyses of a trial's log: causal effects, the personalisation audit and monitoring."""
