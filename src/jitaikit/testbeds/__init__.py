"""Synthetic, published and fitted testbeds, and their file format."""
