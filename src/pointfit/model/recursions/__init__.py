"""Lowers a graph with scans or differential equations to stages of scalar formulas."""
