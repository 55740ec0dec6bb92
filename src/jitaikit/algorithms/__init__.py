"""Decision algorithms: one module or subpackage per family, and a registry of their names."""
