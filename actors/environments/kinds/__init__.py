"""How each kind of environment plays an episode. None of this runs a user's code."""
