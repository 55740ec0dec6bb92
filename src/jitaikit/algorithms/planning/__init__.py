"""Model-based algorithms that plan with a causal graph's fitted or true equations."""
