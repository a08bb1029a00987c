"""Opening an environment, a teacher and a controller together."""
