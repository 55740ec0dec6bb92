"""The simulation loop, its algorithm and environment interfaces, and its random streams."""
