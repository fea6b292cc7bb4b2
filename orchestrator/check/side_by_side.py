"""What `parley bridge` prints: an episode as each role sees it, tokens side by side."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from actors.bridge import Tokens, Transcript, Vocabulary
from actors.types.transcript import Stretch

View = tuple[Vocabulary, Sequence[Tokens]]
_Response = tuple[Vocabulary, list[int]]


def show(console: Console, transcript: Transcript, views: Mapping[str, View]) -> None:
    """Print each role's whole input, then each turn's tokens in rows. The policy is first."""
    turns = len(transcript.turns)
    responses: list[dict[str, _Response]] = [{} for _ in range(turns)]
    for role, (vocabulary, sequences) in views.items():
        for tokens in sequences:
            # A reward model has no read in any turn. Its response is the last one.
            last = Stretch(turns - 1, tokens.prompt_length, len(tokens.ids), 1)
            stretches, ids = tokens.stretches or [last], tokens.ids.tolist()
            for turn, start, stop, _ in stretches:
                responses[turn][role] = vocabulary, ids[start:stop]
            shared = vocabulary.fingerprint == transcript.fingerprint
            console.print(Text.assemble((_printable(role), "bold"), f": {_facts(tokens, shared)}"))
            console.print(_input(_pieces(vocabulary, ids), stretches))

    for number, by_role in enumerate(responses, 1):
        table = Table(title=f"Turn {number}" if turns > 1 else None)
        for role in by_role:
            table.add_column(Text(_printable(role)), overflow="fold")
        for row in _rows(list(by_role.values())):
            table.add_row(*(Text("|".join(map(_label, cell)).replace(" ", "·")) for cell in row))
        console.print(table)


def _facts(tokens: Tokens, shared: bool) -> str:
    facts = [f"{len(tokens.ids)} tokens", f"{'policy' if shared else 'own'} vocabulary"]
    facts += ["prompt cut"] if tokens.counts.get("cut") else []
    facts += [f"{count:g} unknown"] if (count := tokens.counts.get("unknown")) else []
    return ", ".join(facts)


def _input(pieces: list[bytes], stretches: Sequence[Stretch]) -> Text:
    """With all but the responses dimmed."""
    text, shown = Text("  "), 0
    for _, start, stop, _ in stretches:
        text.append(_label(b"".join(pieces[shown:start])), "dim")
        text.append(_label(b"".join(pieces[start:stop])))
        shown = stop
    return text


def _rows(responses: list[_Response]) -> list[list[list[bytes]]]:
    """[rows, roles, tokens] A row ends wherever all roles have a token boundary."""
    columns = [_place(vocabulary, ids) for vocabulary, ids in responses]
    edges = sorted(set.intersection(*({place for place, _ in column} for column in columns)))
    rows: list[list[list[bytes]]] = [[[] for _ in columns] for _ in range(len(edges) + 1)]
    for role, column in enumerate(columns):
        for place, piece in column:
            rows[bisect_left(edges, place)][role].append(piece)
    return [row for row in rows if any(row)]


def _place(vocabulary: Vocabulary, ids: list[int]) -> list[tuple[float, bytes]]:
    """Each token, and where it ends in visible characters: tokenizers differ on spaces and case."""
    segmenter = vocabulary.segmenter
    placed, end = [], 0
    for index, piece in zip(ids, _pieces(vocabulary, ids), strict=True):
        ink = [byte for byte in segmenter.spellings[index] if byte > 0x20]
        unknown = index == segmenter.unknown_id
        end += 1 if unknown else sum(not 0x80 <= byte < 0xC0 for byte in ink)
        # A space or a control token lies between two characters.
        placed.append((end if ink or unknown else end + 0.5, piece))
    return placed


def _pieces(vocabulary: Vocabulary, ids: list[int]) -> list[bytes]:
    """What each token spells, or else its name."""
    spellings = vocabulary.segmenter.spellings
    names = vocabulary.tokenizer.convert_ids_to_tokens(ids)
    return [spellings[index] or str(name).encode() for index, name in zip(ids, names, strict=True)]


def _label(piece: bytes) -> str:
    return _printable(piece.decode(errors="backslashreplace"))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
