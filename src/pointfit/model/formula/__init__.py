"""Bambi's models. Only `builder.py` imports Bambi, and only once it is given one."""
