"""A study together with its log: validation and replay."""
