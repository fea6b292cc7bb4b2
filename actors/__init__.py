"""What runs in Ray workers. Roles are plain classes: nothing here imports Ray or the driver."""
