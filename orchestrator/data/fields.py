"""Finding a row's values by name, and saying which one is missing."""

import difflib
from typing import Any

from actors.bridge.messages import show
from orchestrator.data.records import BadRow, fold

CONVERSATION_KEYS = ("messages", "conversations")
_USUAL_PROMPT_KEYS = ("prompt", "question", "instruction", "problem", "query", "input", "text")


class Fields:
    """One row's values. A shape takes those that it knows, and the rest are the row's columns."""

    def __init__(
        self, record: dict[str, Any], name: str, prompt_key: str, configurable: bool = True
    ) -> None:
        """`configurable` is whether the `data` settings apply, so that advice may name them."""
        self._configurable = configurable
        self.rest = dict(record)
        self.name = name
        self.prompt_key = prompt_key
        self.record = record

    def find(self, *keys: str) -> str | None:
        """The row's own spelling of the first of `keys` that it has."""
        for key in keys:
            if key in self.rest:
                return key
            for name in self.rest:
                if fold(name) == fold(key):
                    return name
        return None

    def get(self, key: str) -> Any:
        """A value that stays among the row's columns, or None."""
        return self.rest.get(self.find(key) or key)

    def take(self, *keys: str) -> Any:
        name = self.find(*keys)
        if name is None:
            raise BadRow(self.missing(keys[0]))
        if (value := self.rest.pop(name)) is None:
            raise BadRow(f"{name!r} is null")
        return value

    def missing(self, key: str) -> str:
        """Say that a column is missing, and suggest which one was meant."""
        close = difflib.get_close_matches(key, self.rest, n=1)
        if not self._configurable:
            fix = f"Rename the column that holds it to {key!r}"
        elif key == self.prompt_key:
            close += filter(None, [self.find(*_USUAL_PROMPT_KEYS, *CONVERSATION_KEYS)])
            fix = "Set data.prompt_key to " + (f"{close[0]!r}?" if close else "the prompt's column")
        else:
            old = close[0] if close else "COLUMN"
            fix = f"Give the source as {{path: ..., rename: {{{old!r}: {key}}}}}"
        return f"has no {key!r}, only {show(list(self.record))}. {fix}"
