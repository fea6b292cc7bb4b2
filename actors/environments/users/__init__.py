"""What calls a user's code, in that code's own process."""
