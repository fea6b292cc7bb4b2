import json
import shutil
from pathlib import Path

import pytest

from actors.errors import InputError
from orchestrator.checkpoint.store import Checkpoint, Checkpoints

STORED = Path(__file__).parents[1] / "end_to_end/format_1/run/checkpoints/step-000002"
MANIFEST = json.loads((STORED / "manifest.json").read_text())


@pytest.fixture
def checkpoints(tmp_path):
    made = Checkpoints(tmp_path)
    for step in (1, 2, 3):
        made.commit(made.begin(step), MANIFEST | {"step": step, "files": {}}, {"kl_coef": step})
    return made


def test_an_uncommitted_checkpoint_does_not_count(checkpoints):
    (checkpoints.begin(4) / "state.json").write_text("{}")
    assert checkpoints.latest(pytest.fail).state == {"kl_coef": 3}


@pytest.mark.parametrize("name", ["state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(checkpoints, name):
    (checkpoints.folder(3) / name).write_text('{"kl_')
    told = []
    assert checkpoints.latest(told.append).step == 2
    assert str(checkpoints.folder(3) / name) in str(told[0])
    checkpoints.set_aside_after(2)
    assert checkpoints.steps() == [1, 2]
    assert len(list(checkpoints.path.glob("damaged-000003-*"))) == 1


def test_a_run_does_not_start_over_when_every_checkpoint_is_damaged(checkpoints):
    for step in (1, 2, 3):
        (checkpoints.folder(step) / "state.json").unlink()
    with pytest.raises(InputError, match="no earlier checkpoint"):
        checkpoints.latest(lambda damage: None)


def test_pruning_spares_the_newest_and_the_best(checkpoints):
    checkpoints.prune(keep=1, best=[1])
    assert sorted(path.name for path in checkpoints.path.iterdir()) == [
        "step-000001",
        "step-000003",
    ]


def test_pruning_spares_the_copies_that_a_user_made(checkpoints):
    copies = [checkpoints.path / f"step-000001-{suffix}" for suffix in ("2", "bad", "20250131")]
    for copy in copies:
        shutil.copytree(checkpoints.folder(1), copy)
    checkpoints.prune(keep=1, best=[])
    assert checkpoints.steps() == [3]
    assert all(copy.is_dir() for copy in copies)


def test_a_later_format_asks_for_an_upgrade(checkpoints):
    (checkpoints.folder(3) / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade Parley"):
        Checkpoint.open(checkpoints.folder(3))
