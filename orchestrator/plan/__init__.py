"""Pure functions from config and hardware to placement, memory and shares of work."""
