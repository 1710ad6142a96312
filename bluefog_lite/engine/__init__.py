"""Runs exchanges: send these bytes to those peers, receive from others, and mix or place them."""
