"""Tables, ArviZ objects, plots and files."""
