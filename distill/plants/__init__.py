"""Plants as their files describe them: equations, boxes and cost. They need no torch."""
