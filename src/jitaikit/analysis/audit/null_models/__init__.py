"""Null models: their specification, their estimation and the environments that run them."""
