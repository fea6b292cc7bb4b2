"""How a call of a user's code goes wrong."""


class Failure(Exception):
    """This attempt at an episode cannot go on. The message says why, to the user."""


class Raised(Failure):
    """The code raised an exception, or returned what its interface does not allow."""


class Overran(Failure):
    """The code was stopped at its deadline."""
