"""What a teacher has that a reference lacks: its settings, and the client of a server."""
