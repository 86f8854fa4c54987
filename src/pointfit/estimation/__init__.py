"""Finds the maximum and says what kind of maximum it is."""
