import datetime
import gzip
import json
import os
import subprocess
import sys

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from orchestrator.data import load_prompts
from orchestrator.data.formats import json_rows

ROWS = [
    {"prompt": 'Say "hi", then; stop', "label": "007"},
    {"prompt": "Un café\nsans lait", "label": "2024-01-02"},
    {"prompt": "NA", "label": "1.50"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
TSV = FRAME.to_csv(index=False, sep="\t")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_FORMS = {
    "clean.csv": CSV.encode(),
    "bom-crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.csv": CSV.replace("\n", "\r").encode(),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";").encode(),
    "sep-line.csv": ("sep=;\n" + FRAME.to_csv(index=False, sep=";")).encode(),
    "title.csv": ("My prompts,\n\n" + CSV + ",\n\n").encode(),
    "title-prompt.csv": ("Prompt\n" + CSV).encode(),
    "title-prompt-padded.csv": ("Prompt,\nMade in May,\n,\n" + CSV).encode(),
    "title-prompt.tsv": ("Prompt\n\n" + TSV).encode(),
    "header-case.CSV": CSV.replace("prompt,label", "Prompt , LABEL").encode(),
    "index.csv": FRAME.to_csv().encode(),
    "clean.tsv": TSV.encode(),
    "excel-unicode.txt": TSV.encode("utf-16"),
    "clean.jsonl": LINES.encode(),
    "blank-lines.jsonl": ("\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "packed.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "lines.json": LINES.encode(),
    "lines.txt": LINES.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "pandas.json": FRAME.to_json().encode(),
    "columns.json": json.dumps(FRAME.to_dict("list")).encode(),
    "clean.parquet": FRAME.set_axis([5, 1, 2]).to_parquet(),
}


def read(source, **options):
    return [{"prompt": row.prompt, **row.columns} for row in load_prompts(source, **options)]


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_reads_the_same_and_labels_keep_their_text(tmp_path, name):
    assert read(save(tmp_path, name, SAVED_FORMS[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", "One, two\r\n\r\n  three\r\n", ["One, two", "  three"]),
        ("a.csv", 'prompt\nOne, two\n"a\nb"\n', ["One, two", "a\nb"]),
        ("a.tsv", 'prompt\tn\n"Hi" she said\t1\n"open\t2\n', ['"Hi" she said', '"open']),
        ("a.tsv", 'n\tprompt\n1\t"def f():\n\tpass"\n', ["def f():\n\tpass"]),
        ("a.csv", "Prompt\nprompt\none\n", ["one"]),
        ("a.csv", "prompt\none\nprompt, please\ntwo\n", ["one", "prompt, please", "two"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.jsonl", '{"Prompt": "one"}', ["one"]),
        ("a.csv", "prompt\n" + "x" * 200_000, ["x" * 200_000]),
    ],
    ids=[
        *("text", "one column", "unquoted tsv", "quoted tsv", "title", "no title"),
        *("strings", "one row", "long cell"),
    ],
)
def test_bare_prompts_keep_their_punctuation(tmp_path, name, content, prompts):
    assert [row["prompt"] for row in read(save(tmp_path, name, content))] == prompts


def test_messages_that_pandas_wrote_into_a_cell_are_messages(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "It's late"}]}]
    assert read(save(tmp_path, "a.csv", pd.DataFrame(rows).to_csv())) == rows


def test_json_values_keep_their_own_types_from_row_to_row(jsonl):
    rows = [{"prompt": "p", "answer": answer} for answer in (7, "007", 1.5, [1], {"a": None})]
    assert read(jsonl(rows)) == rows


def test_verl_layout_keeps_its_nested_values(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "3 + 4?"}],
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 0, "tags": ["a"]},
    }
    pd.DataFrame([row | {"day": datetime.date(2024, 1, 2)}]).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [row | {"day": "2024-01-02"}]


def test_evaluation_never_falls_back_on_the_train_split(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS[:2]), datasets.Dataset.from_list(ROWS[2:])
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    datasets.DatasetDict(train=train).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "both") == ROWS[:2]
    assert read(tmp_path / "both", key="data.eval") == ROWS[2:]
    assert read({"path": tmp_path / "both", "split": "test"}) == ROWS[2:]
    with pytest.raises(InputError, match=r"no split 'validation'.*\['train'\]"):
        read(tmp_path / "one", key="data.eval")


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.integers(1, 9))
def test_a_json_array_reads_the_same_wherever_its_chunks_end(tmp_path_factory, prompts, chunk):
    rows = [{"prompt": prompt, "n": 123} for prompt in prompts]
    path = save(tmp_path_factory.mktemp("json"), "a.json", json.dumps(rows, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
        assert read(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "a.csv row 3: .*Save the file as UTF-8"),
        ("a.csv", "prompt,label\nok,1\nOne, two,3\n", "row 3: needs 2 cells and has 3"),
        ("a.csv", 'prompt,label\n"open,1\nnext,2\n', "row 2: has a stray quote"),
        ("a.tsv", 'prompt\tn\n"open\t1\nnext\t2\nis 5"\t3\n', 'row 2: has a " that joins it'),
        ("a.tsv", 'prompt\tn\nok\t1\n"open\t2\nnext\t5"\n', 'row 3: has a " that joins it'),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns called 'prompt'"),
        ("a.csv", "prompt,label\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}\n', "row 1: is not valid JSON"),
        ("a.jsonl", '{"prompt": "half \\ud83d"}', "row 1: is not valid Unicode"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}]', "not valid JSON.*line 3"),
        ("a.json", '[{"prompt": "a"},', "cut short"),
        ("a.json", '{"question": "a", "tags": ["b"]}', "row 1: has no 'prompt'"),
        ("a.jsonl.gz", SAVED_FORMS["packed.jsonl.gz"][:-20], "cannot be read"),
        ("a.parquet", SAVED_FORMS["clean.parquet"][:-20], "cannot be read as Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.doc", "text", "unknown ending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_broken_file_gets_a_message_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path, name, content))


@pytest.mark.parametrize("name", ["prompts.jsonl", "missing/prompts.csv", "here/prompts"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        read(name)


def test_a_hub_name_goes_to_the_hub_loader(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"owner/name .*did not load from the hub.*Offline"):
        read("owner/name")


def test_local_sources_are_lazy_and_silent_and_use_no_network(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    names = ["clean.csv", "clean.jsonl", "clean.parquet"]
    paths = [tmp_path / "saved", *(save(tmp_path, name, SAVED_FORMS[name]) for name in names)]
    script = """
import os, sys
def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)
sys.addaudithook(forbid)
from orchestrator.data import load_prompts
assert not {"datasets", "pyarrow", "torch"} & set(sys.modules)
print(len(load_prompts(sys.argv[1:]).batch(1, 12, 0, True)))
"""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    online = {key: value for key, value in os.environ.items() if "OFFLINE" not in key}
    done = subprocess.run(
        [sys.executable, "-c", script, *paths],
        env=online | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "12\n", "")
    assert not list(scratch.glob("parley-*"))
