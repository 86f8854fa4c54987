"""Scalar formulas for one row: simplified, differentiated and turned into NumPy code."""
