"""What the `rule` kind needs to find, call and contain a function."""
