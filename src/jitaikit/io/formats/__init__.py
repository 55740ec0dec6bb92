"""Readers that decode a file into uninterpreted cells."""
