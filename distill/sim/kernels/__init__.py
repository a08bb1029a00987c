"""Fused closed-loop rollouts of a whole population, generated from a plant."""
