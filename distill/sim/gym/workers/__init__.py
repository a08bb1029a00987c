"""Gymnasium episodes on other processes and machines. Needs no torch."""
