"""What a controller does in closed loop: measured, and proved."""
