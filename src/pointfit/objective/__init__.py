"""Evaluates a model: its value and derivatives, with effects integrated out on request."""
