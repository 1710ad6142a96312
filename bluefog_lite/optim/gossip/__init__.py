"""One exchange with the neighbors, in the form that a codec chooses. Start at `exchange.py`."""
