"""Generation of a draft study file from a log."""
