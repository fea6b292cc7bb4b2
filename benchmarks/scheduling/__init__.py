"""The real step, buffer, queues and device locks, over roles that only take time."""
