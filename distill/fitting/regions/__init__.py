"""Several laws: finding the gate, and searching with it."""
