"""What a step costs the driver: the real step on real Ray, over roles that answer at once."""
