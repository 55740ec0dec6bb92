"""Variables, terms, equations and arms."""
