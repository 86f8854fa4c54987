"""Draws from the exact posterior. Read `tree.py` first, and then `routes.py`.

`x` is the vector of all parameters, `z` its free part without the effects, and `y` is `z` in units
that are standard normal at the first mode. NUTS moves `w`, the whitened `z` and effects together.
"""
