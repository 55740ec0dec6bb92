"""Array types, input limits, input tracking and the settings base class."""
