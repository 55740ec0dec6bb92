"""Trial design: sample size, simulation, and the tuning and comparison of algorithms."""
