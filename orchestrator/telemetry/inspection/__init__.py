"""A few samples of each step, action by action: what is stored of them, and their view."""
