"""What every role that trains has in common."""
