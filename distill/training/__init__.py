"""Trainers that make teachers."""
