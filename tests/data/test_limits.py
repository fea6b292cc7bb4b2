"""Rows that are absurd, or damaged."""

import csv
import gzip
import io
import json
import subprocess
import sys
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest

from actors.errors import InputError
from orchestrator.data import load_demonstrations, load_pairs, load_prompts, read_responses
from tests.damage import mistyped, seeds, torn

LONG = "é" * (2**23 + 1)
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
]
ANSWER = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
PLAIN = {"prompt": "Why?", "response": "So", "chosen": "So", "rejected": "No", "margin": 1}
ROWS = [
    PLAIN,
    {"prompt": TURNS, "chosen": [ANSWER], "rejected": "No", "response": ANSWER, "tools": [CALL]},
    {"messages": [*TURNS, ANSWER], "system": "Be kind"},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
    {"instruction": "Add", "input": "1 2", "output": "3", "history": [["a", "b"]]},
]
READERS = [load_prompts, load_demonstrations, load_pairs, read_responses]


@pytest.mark.parametrize(
    ("read", "row", "what"),
    [
        (load_prompts, {"prompt": LONG}, "the prompt"),
        (load_prompts, {"prompt": "a", "system": LONG}, "the prompt"),
        (load_pairs, PLAIN | {"rejected": LONG}, "'rejected'"),
        (load_demonstrations, {"messages": [TURNS[0], ANSWER | {"content": LONG}]}, "'messages'"),
    ],
)
def test_text_beyond_the_limit_is_refused(tmp_path, read, row, what):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row, ensure_ascii=False), "utf-8")
    with pytest.raises(InputError, match=f"row 1: {what} has 16.0 MiB of text, and the limit"):
        read(str(path))


def test_another_column_may_be_longer(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(PLAIN | {"tests": LONG}))
    assert len(load_pairs(str(path))) == 1


@pytest.mark.parametrize("depth", [256, 900, 100_000])
def test_a_row_that_is_nested_too_deeply_is_refused(tmp_path, depth):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "a", "b": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(InputError, match="row 1: is nested deeper than the limit of 256 levels"):
        load_prompts(str(path))


def test_the_command_refuses_such_a_row_before_it_imports_torch(tmp_path):
    (path := tmp_path / "a.txt").write_text(f"Short\n{LONG}\n")
    command = [sys.executable, "-X", "importtime", "-m", "parley", "check", "guess"]
    done = subprocess.run([*command, f"data.eval={path}"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "error: data.eval: a.txt row 2: the prompt has 16.0 MiB" in done.stderr
    assert " torch" not in done.stderr


def files():
    lines = "\n".join(map(json.dumps, [PLAIN] * 3)).encode()
    table, parquet = io.StringIO(), io.BytesIO()
    csv.writer(table).writerows([PLAIN, PLAIN.values(), [json.dumps(TURNS), "a", "b", "c", ""]])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PLAIN] * 3), parquet)
    return {
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines, mtime=0),
        "a.json": json.dumps({"data": [PLAIN] * 3}, indent=1).encode(),
        "a.csv": table.getvalue().encode(),
        "a.tsv": "prompt\tresponse\nWhy?\tSo\n".encode("utf-16"),
        "a.txt": b"Why?\nHow?\n",
        "a.parquet": parquet.getvalue(),
    }


def test_a_damaged_file_loads_or_is_refused(tmp_path):
    whole = files()
    for rng in seeds(100):
        name = rng.choice(list(whole))
        (tmp_path / name).write_bytes(torn(whole[name], rng))
        (tmp_path / "b.jsonl").write_text(json.dumps(mistyped(rng.choice(ROWS), rng)))
        for path, read in ((name, rng.choice(READERS)), *(("b.jsonl", each) for each in READERS)):
            with suppress(InputError):
                list(read(str(tmp_path / path)))
