"""Draws from the exact posterior, by methods that start from what the fit has found."""
