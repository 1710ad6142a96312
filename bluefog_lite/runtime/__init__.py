"""The life of a rank's process: its settings, finding the other ranks, and leaving them."""
