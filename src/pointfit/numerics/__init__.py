"""Arrays in, arrays out: nothing here knows about PyMC."""
