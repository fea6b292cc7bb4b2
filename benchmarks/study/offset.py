"""A reward that the response cannot change. It is noise, until a critic learns to subtract it."""


def offset(prompt: str, response: str, **columns: object) -> float:
    return 2.0 if prompt.split()[-1] in ("is", "was") else -2.0
