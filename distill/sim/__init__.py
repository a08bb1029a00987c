"""Environments, and ways to run episodes in them."""
