"""Text summaries, figures and HTML pages, built from result tables."""
