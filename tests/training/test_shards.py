"""Slices in files, without a trainer."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors import storage
from actors.errors import Damaged
from actors.training import slice_file
from actors.training.shards import Part, PendingSave, Slice
from tests.training.roles import same

SHAPES = {"matrix": (7, 13), "one": (), "experts": (3, 5, 11), "bias": (2,)}
TENSORS = {
    name: torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for name, shape in SHAPES.items()
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(slice_file, "BLOCK", 4)


@pytest.fixture
def reads(monkeypatch):
    """The file and size of each."""
    seen, read = [], storage.read

    def noting(file, start, size):
        seen.append((file.name, size))
        return read(file, start, size)

    monkeypatch.setattr(storage, "read", noting)
    return seen


def shares(tensors, rank, ranks):
    return {name: Slice.whole(tensor).share(rank, ranks) for name, tensor in tensors.items()}


def write(folder, ranks):
    saves = [PendingSave({"weights": shares(TENSORS, rank, ranks)}) for rank in range(ranks)]
    return [save.write(folder, rank) for rank, save in enumerate(saves)]


def blank():
    return {name: torch.full(shape, torch.nan) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("seed", range(20))
def test_any_range_is_read_from_any_number_of_writers_and_nothing_beside_it(seed, tmp_path):
    chance = random.Random(seed)
    write(tmp_path, chance.randint(1, 7))
    found, expected, wanted = blank(), blank(), {}
    for name, tensor in TENSORS.items():
        start, stop = sorted(chance.randint(0, tensor.numel()) for _ in "ab")
        expected[name].view(-1)[start:stop] = tensor.view(-1)[start:stop]
        wanted[name] = Slice.whole(found[name]).within(range(start, stop))
    Part(tmp_path, "weights").fill(wanted)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def test_a_rank_of_the_same_layout_reads_its_own_file_in_few_requests(tmp_path, reads):
    write(tmp_path, 4)
    part, wanted = Part(tmp_path, "weights"), shares(blank(), 1, 4)
    reads.clear()
    part.fill(wanted)
    assert {file for file, _ in reads} == {"weights-00001.safetensors"}
    _table, *sizes = (size for _, size in reads)
    assert sum(sizes) == 4 * (23 + 42 + 1)
    assert len(sizes) == 3
    assert max(sizes) <= 4 * 32


def test_plain_safetensors_opens_the_files(tmp_path):
    write(tmp_path, 3)
    files = [load_file(path) for path in sorted(tmp_path.iterdir())]
    same({n: torch.cat([f[n] for f in files]).view(s) for n, s in SHAPES.items()}, TENSORS)


def test_whole_tensors_of_format_1_are_read_in_slices(tmp_path):
    for rank, names in enumerate([("matrix", "one"), ("experts", "bias")]):
        save_file({n: TENSORS[n] for n in names}, tmp_path / f"weights-{rank:05}.safetensors")
    found = blank()
    for rank in range(3):
        Part(tmp_path, "weights").fill(shares(found, rank, 3))
    same(found, TENSORS)


def test_every_changed_byte_and_every_other_size_is_found_by_the_driver_or_the_reader(tmp_path):
    ((name, checksum),) = write(tmp_path, 4)[0].items()
    path, by_reader = tmp_path / name, 0
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    resized = (whole[:size] for size in range(0, len(whole), 7))
    for content in itertools.chain(flipped, resized, [whole + b"\0"]):
        path.write_bytes(content)
        with pytest.raises(Damaged, match=f"{name} is damaged"):
            slice_file.verify(path, checksum, blocks=True)
        try:
            slice_file.verify(path, checksum)
        except Damaged:
            continue
        with pytest.raises(Damaged, match=f"{name} is damaged: a checksum of"):
            Part(tmp_path, "weights").fill(shares(blank(), 0, 4))
        by_reader += 1
    assert by_reader == 4 * (23 + 1 + 42 + 1), "the numbers, which the driver does not read"


def test_a_missing_file_is_damage_to_those_who_need_it(tmp_path):
    write(tmp_path, 2)
    (tmp_path / "weights-00001.safetensors").unlink()
    Part(tmp_path, "weights").fill(shares(blank(), 0, 2))
    with pytest.raises(Damaged, match="does not hold all of matrix"):
        Part(tmp_path, "weights")["matrix"]


def test_a_second_attempt_writes_the_same_file_after_the_state_has_changed(tmp_path, monkeypatch):
    (expected,) = write(tmp_path / "calm", 1)
    live, genuine = {name: tensor.clone() for name, tensor in TENSORS.items()}, storage.write
    save = PendingSave({"weights": shares(live, 0, 1)})

    def twice(file, blocks):
        genuine(file, lambda: itertools.islice(blocks(), 3))
        save.detach()
        for tensor in live.values():
            tensor.zero_()
        genuine(file, blocks)

    monkeypatch.setattr(storage, "write", twice)
    assert save.write(tmp_path / "retried", 0) == expected
    same(dict(Part(tmp_path / "retried", "weights")), TENSORS)
