"""Reports on comparisons, fitted testbeds, sample sizes and error rates."""
