"""Searches on return, on plants and on Gymnasium tasks."""
