"""Gymnasium environments, and plants as Gymnasium environments."""
