"""Formulas as machine code, for loops whose steps depend on one another."""
