"""Checks that a trial is running as planned. None compares outcomes between actions."""
