"""Finding a model's files, on the hub or in a folder, and reading its configuration."""
