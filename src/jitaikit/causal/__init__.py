"""Daily causal graphs, their sufficient states, testbeds and periodic MDPs."""
