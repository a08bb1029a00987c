"""Reachability: sets that hold every trajectory of a plant under a law. Needs no torch."""
