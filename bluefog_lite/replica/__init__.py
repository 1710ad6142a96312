"""One copy of a model with its inner optimizer: what of it is shared, and how it moves."""
