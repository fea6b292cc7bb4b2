"""Revisions, `data_files` and slices, for which `datasets` itself is the reference."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pytest

from actors.errors import InputError
from orchestrator.data import load_prompts

SPLITS = {"train": [f"a{i}" for i in range(25)], "test": [f"b{i}" for i in range(5)]}
CARD = """\
---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
---
"""


def lines(prompts):
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)


def read(key="data.train", **source):
    return [row.prompt for row in load_prompts(source, key=key)]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("repo").mkdir()
    Path("repo/README.md").write_text(CARD)
    for name, prompts in SPLITS.items():
        Path(f"repo/{name}.jsonl").write_text(lines(prompts))
    tables = {name: datasets.Dataset.from_dict({"prompt": rows}) for name, rows in SPLITS.items()}
    datasets.DatasetDict(tables).save_to_disk("saved")


@pytest.mark.parametrize(
    "split", ["train[:7]", "train[:10%]+test", "test[-2:]+train[30%:50%]", "train[20:999]", "all"]
)
def test_a_slice_is_the_rows_that_datasets_gives(split):
    expected = list(datasets.load_dataset("repo", "main", split=split)["prompt"])
    assert read(path="repo", subset="main", split=split) == expected
    assert read(path="saved", split=split) == expected
    by_split = {"train": "train.jsonl", "test": ["test.*"]}
    assert read(path="repo", data_files=by_split, split=split) == expected


def test_one_file_can_be_sliced_into_training_and_evaluation():
    assert read(path="repo/train.jsonl", split="train[:-2]") == SPLITS["train"][:23]
    assert read("data.eval", path="repo/train.jsonl", split="train[-2:]") == ["a23", "a24"]


def test_evaluation_takes_data_files_unless_they_are_named_for_training():
    assert read("data.eval", path="json", data_files="repo/test.jsonl") == SPLITS["test"]
    with pytest.raises(InputError, match="no split 'validation'"):
        read("data.eval", path="json", data_files={"train": "repo/train.jsonl"})


def test_local_data_files_keep_their_text_and_a_bad_row_names_its_file():
    Path("1.csv").write_text("prompt\n007\n")
    assert read(path="csv", data_files="*.csv") == ["007"]
    Path("2.csv").write_text("prompt,n\nok,1\nshort\n")
    with pytest.raises(InputError, match=r"row 3 of 2\.csv: needs 2 cells"):
        read(path="csv", data_files="*.csv")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "saved", "split": "train[:5]+tset"}, r"no split 'tset'.*\['train', 'test'\]"),
        ({"path": "saved", "split": "train[5]"}, r"no slice 'train\[5\]'.*train\[:1000\]"),
        ({"path": "saved", "split": "train[:150%]"}, "no slice"),
        ({"path": "saved", "split": "train[9:3]"}, "has no rows"),
        ({"path": "saved", "revision": "v1"}, "has no revision"),
        ({"path": "repo/test.jsonl", "split": "test"}, r"no split 'test'.*\['train'\]"),
        ({"path": "repo/test.jsonl", "data_files": "a"}, "one file, so it has no data_files"),
        ({"path": "."}, "Name the files in it"),
        ({"path": "repo", "data_files": ["test.jsonl", "*.csv"]}, r"'\*\.csv', which is no file"),
        ({"path": "repo", "data_files": "../a.csv"}, "outside `path`"),
        ({"path": "json", "data_files": "http://127.0.0.1:1/a.json"}, "is a URL"),
        ({"path": "json", "data_files": []}, "data_files: needs a file"),
    ],
)
def test_a_source_that_cannot_be_met_is_refused_with_the_reason(source, message):
    with pytest.raises(InputError, match=message):
        read(**source)


COMMITS = {"main": "a" * 40, "007": "b" * 40}
FILES = {
    "a" * 40: {"train.jsonl": lines(["new"])},
    "b" * 40: {"train.jsonl": lines(["old", "older"]), "extra/more.jsonl": lines(["more"])},
}


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as `datasets` asks for, with one data set at two revisions."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        rest = unquote(urlsplit(self.path).path).partition("/owner/name")[2]
        _, route, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = COMMITS.get(revision or "main", revision)
        files = FILES.get(commit, {})
        listing = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
        listing += [{"type": "directory", "path": "extra", "oid": "0"}] * (len(files) > 1)
        if route == "tree" and "recursive=true" not in self.path.lower():
            listing = [each for each in listing if each["path"].rpartition("/")[0] == name]
        info = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        answer = files.get(name) if route == "resolve" else json.dumps(info)
        body = json.dumps(listing) if route in ("tree", "paths-info") else answer
        self.send_response(200 if body else 404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1((commit + name).encode()).hexdigest())
        self.send_header("Content-Length", str(len(body or "")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body.encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


def test_a_hub_data_set_is_read_at_its_revision(tmp_path):
    script = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # That service has a host of its own.
from orchestrator.data import load_prompts
old = {"path": "owner/name", "revision": "007"}
for source in ("owner/name", old | {"split": "train[:1]"}, old | {"data_files": "extra/*"}):
    print(*(row.prompt for row in load_prompts(source, key="data.train")))
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # The libraries read their address on import.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert done.stdout == "new\nold\nmore\n", done.stderr
