"""Estimation of causal excursion effects and of the benefit of adapting, from a trial's log."""
