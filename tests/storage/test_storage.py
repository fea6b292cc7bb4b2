import gc
import os
import random
import sys

import fsspec
import pytest

from actors import storage
from actors.errors import InputError
from actors.hub.publishing import publishing
from actors.storage import StoreError, Uri, objects
from orchestrator.checkpoint.export import require_empty
from tests.s3 import STALL

PART = 5 * 2**20
LARGE = random.Random(0).randbytes(2 * PART + 3)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(objects, "PART", PART)


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "a [b]"
    return storage.locate("uri", f"{request.getfixturevalue('s3').uri}/a [b]/")


def test_a_disk_and_a_bucket_give_the_same_answers(folder):
    assert storage.names(folder) == []
    storage.write(folder / "in/large", lambda: [LARGE[:7], memoryview(LARGE)[7:]])
    storage.write(folder / "inner", list)
    assert storage.names(folder) == ["in", "inner"]
    assert storage.read_all(folder / "in/large") == LARGE
    assert storage.read_all(folder / "inner") == b""
    for start, size in [(5, 9), (5, 0), (len(LARGE) - 2, 9), (len(LARGE), 9)]:
        assert storage.read(folder / "in/large", start, size) == LARGE[start : start + size]
    storage.remove(folder / "in")
    storage.remove(folder / "in")
    assert [storage.exists(folder / name) for name in ("in", "inner")] == [False, True]
    with pytest.raises(FileNotFoundError, match="in/large"):
        storage.read(folder / "in/large", 0, 1)


def test_a_write_that_breaks_off_leaves_the_old_file(folder):
    def blocks():
        yield b"new"
        raise InputError("broken")

    storage.write_text(folder / "file", "old")
    with pytest.raises(InputError, match="broken"):
        storage.write(folder / "file", blocks)
    gc.collect()
    assert storage.read_all(folder / "file") == b"old"
    assert storage.names(folder) == ["file"]


def test_an_upload_holds_one_part_at_a_time(s3):
    parts = []
    s3.fault = lambda request: parts.append((request.content_length or 0) // 2**20)
    storage.write(Uri(s3.uri) / "file", lambda: [LARGE])
    assert [size for size in parts if size] == [5, 5]


@pytest.mark.parametrize("fault", [(500, "InternalError"), STALL, "expiry"])
def test_an_upload_gets_over_a_fault_in_its_middle(s3, fault):
    faults = [fault]

    def second_part(request):
        if request.args.get("partNumber") == "2" and faults:
            return s3.renew_key() if faults.pop() == "expiry" else fault
        return None

    s3.fault = second_part
    folder = Uri(f"{s3.uri}/run", timeout=3)
    storage.write(folder / "file", lambda: [LARGE])
    assert s3.objects() == {"run/file": LARGE}
    assert s3.unfinished_uploads() == 1
    objects.abort_uploads(Uri(f"{s3.uri}/ru"))
    assert s3.unfinished_uploads() == 1, "another run's are left alone"
    objects.abort_uploads(folder)
    assert s3.unfinished_uploads() == 0


def test_a_store_that_never_answers_is_an_error_and_not_a_missing_file(s3):
    s3.fault = lambda request: STALL
    with pytest.raises(StoreError, match=f"cannot read {s3.uri}/file: no answer in 0.1 s"):
        storage.exists(Uri(s3.uri, timeout=0.1) / "file")


@pytest.mark.parametrize(
    ("uri", "problem"),
    [
        ("s3://KEY:hunter2@bucket/run", "credentials"),
        ("s3://KEY:hunter2/more@bucket/run", "credentials"),
        ("az://container/run?sig=hunter2", "credentials"),
        ("abfs://container:hunter2@account.dfs.core.windows.net/run", "credentials"),
        ("https://hunter2@host/run", "begins with s3://"),
        ("s3:/bucket/run", "s3://bucket/folder"),
        ("s3:///run", "s3://bucket/folder"),
        ("s3://bucket/../run", "s3://bucket/folder"),
    ],
)
def test_a_bad_uri_is_refused_without_being_quoted(uri, problem, monkeypatch):
    monkeypatch.setattr(fsspec, "url_to_fs", pytest.fail)
    with pytest.raises(InputError, match=f"^key: .*{problem}") as refusal:
        storage.locate("key", uri)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("uri", "client", "extra"),
    [("gs://b/run", "gcsfs", "gcs"), ("abfs://c@a.dfs.core.windows.net/run", "adlfs", "azure")],
)
def test_a_missing_client_names_its_extra(uri, client, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(InputError, match=rf"^key: .*pip install 'parley-rlhf\[{extra}\]'"):
        storage.locate("key", uri)


@pytest.mark.parametrize("to", [".", "../link", "../volume"])
def test_a_model_goes_into_a_folder_that_cannot_be_replaced(to, tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    (volume / "lost+found").mkdir()
    (tmp_path / "link").symlink_to(volume)
    monkeypatch.chdir(volume)
    inode = volume.stat().st_ino
    require_empty(folder := storage.locate("--to", to))
    with publishing(folder) as staging:
        (staging / "config.json").write_text("{}")
    assert sorted(os.listdir()) == ["config.json", "lost+found"]  # noqa: PTH208
    assert volume.stat().st_ino == inode
    assert (tmp_path / "link").is_symlink()


def test_a_new_model_replaces_the_old_one_only_once_it_is_whole(folder):
    def publish(*names):
        with publishing(folder) as staging:
            for name in names:
                (staging / name).write_text(name)

    publish("config.json", "model-1.safetensors")
    with pytest.raises(FileNotFoundError):
        publish("model.safetensors", "no/such")
    assert storage.names(folder) == ["config.json", "model-1.safetensors"]
    publish("config.json", "model.safetensors")
    assert storage.names(folder) == ["config.json", "model.safetensors"]
