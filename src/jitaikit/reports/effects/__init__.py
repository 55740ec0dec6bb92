"""Reports on causal excursion effects and the benefit of adapting."""
