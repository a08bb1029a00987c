"""Control laws, and the controller file that holds one. They need no torch."""
