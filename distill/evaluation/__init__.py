"""What a controller does in closed loop, measured and put into words."""
