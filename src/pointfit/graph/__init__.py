"""Reads a PyMC model: the role of each term, the parameters, and the structure of its rows."""
