"""Loading, running and exporting the models that play the roles."""
