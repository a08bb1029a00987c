"""Episodes of linear controllers on other processes and machines. Needs no torch."""
