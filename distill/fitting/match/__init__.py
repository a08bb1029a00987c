"""The distance to a teacher's actions, and the search that minimises it."""
