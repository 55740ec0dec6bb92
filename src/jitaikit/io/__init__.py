"""Readers for tables, logs and graphs, study file drafts, and atomic output."""
