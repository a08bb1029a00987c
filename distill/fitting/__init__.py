"""From a teacher to a linear controller."""
