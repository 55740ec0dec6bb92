"""Loading, adaptation and validation of user-defined algorithms."""
