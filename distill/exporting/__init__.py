"""`export`, and one writer per format. They need no torch."""
