"""Decentralized training: one wrapper around the user's optimizer, and the rules that it runs."""
