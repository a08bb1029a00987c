"""One export format each. They need no torch."""
