"""What `parley bridge` prints: one response as each role sees it, tokens side by side."""

from collections.abc import Mapping

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from actors.bridge import Tokens, Transcript, Vocabulary

View = tuple[Vocabulary, Tokens]


def show(console: Console, transcript: Transcript, views: Mapping[str, View]) -> None:
    """Print each role's whole input, then the response's tokens in rows. The policy is first."""
    for role, (vocabulary, tokens) in views.items():
        shared = vocabulary.fingerprint == transcript.fingerprint
        facts = [f"{len(tokens.ids)} tokens", f"{'policy' if shared else 'own'} vocabulary"]
        facts += ["prompt cut"] if tokens.counts.get("cut") else []
        facts += [f"{count:g} unknown"] if (count := tokens.counts.get("unknown")) else []
        console.print(Text.assemble((_printable(role), "bold"), f": {', '.join(facts)}"))
        labels = _labels(vocabulary, tokens.ids.tolist())
        prompt, response = labels[: tokens.prompt_length], labels[tokens.prompt_length :]
        console.print(Text.assemble("  ", ("".join(prompt), "dim"), "".join(response)))

    table = Table()
    for role in views:
        table.add_column(Text(_printable(role)), overflow="fold")
    for row in _rows(list(views.values())):
        table.add_row(*(Text("|".join(cell).replace(" ", "·")) for cell in row))
    console.print(table)


def _rows(views: list[View]) -> list[list[list[str]]]:
    """[rows, roles, tokens] A row ends wherever all roles have a token boundary."""
    responses = [tokens.ids[tokens.prompt_length :].tolist() for _, tokens in views]
    places = [_places(view[0], ids) for view, ids in zip(views, responses, strict=True)]
    edges = sorted(set.intersection(*map(set, places)) - {0})
    rows: list[list[list[str]]] = [[[] for _ in views] for _ in range(len(edges) + 1)]
    for column, (vocabulary, _) in enumerate(views):
        start = 0
        for label, end in zip(_labels(vocabulary, responses[column]), places[column], strict=True):
            # A token with no ink, such as a space or a terminator, goes with what follows it.
            rows[np.searchsorted(edges, max(end, start + 1))][column].append(label)
            start = end
    return [row for row in rows if any(row)]


def _places(vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """Where each token ends, in visible characters: tokenizers differ on spaces and accents."""
    segmenter = vocabulary.segmenter
    ink = [
        1
        if index == segmenter.unknown_id and index not in vocabulary.end_ids
        else sum(byte > 0x20 and not 0x80 <= byte < 0xC0 for byte in segmenter.spellings[index])
        for index in ids
    ]
    return [int(place) for place in np.cumsum(ink)]


def _labels(vocabulary: Vocabulary, ids: list[int]) -> list[str]:
    spellings = vocabulary.segmenter.spellings
    names = vocabulary.tokenizer.convert_ids_to_tokens(ids)
    return [
        _printable(spellings[index].decode(errors="backslashreplace") or str(name))
        for index, name in zip(ids, names, strict=True)
    ]


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
