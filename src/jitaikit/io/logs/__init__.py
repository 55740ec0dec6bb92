"""Conversion between tables and validated trial logs."""
