"""Randomised least-squares value iteration (Gao, Lai, Klasnja and Murphy, 2025)."""
