"""A plant under a law, with all that is uncertain about the two. It needs no torch."""
