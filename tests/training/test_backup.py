"""A rank's state in host memory. tests/stages/test_resuming.py has its use in a run."""

import os

import pytest

from actors.config import LoraConfig
from actors.errors import Damaged
from tests.tiny import tiny_model
from tests.training import ranks, roles


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_stage": 0},
        {
            "zero_stage": 1,
            "dtype": "bf16",
            "deepspeed": {"data_types": {"grad_accum_dtype": "fp32"}},
        },
        {"zero_stage": 2, "dtype": "bf16"},
        {"zero_stage": 3, "lora": LoraConfig()},
    ],
    ids=str,
)
def test_each_rank_goes_on_exactly_from_its_own_file(two_ranks, tmp_path, settings):
    for original, successor in two_ranks(ranks.succeed, tiny_model(), tmp_path, **settings):
        roles.same(successor, original)


def test_a_file_that_ends_early_is_damaged(tmp_path):
    (file := tmp_path / "backup").touch()
    trainer = roles.build("policy", tiny_model(), zero_stage=0)
    trainer.back_up(file)
    assert trainer.backup_size() == 12 * sum(p.numel() for p in trainer.model.parameters())
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(Damaged, match="ends early"):
        trainer.restore_backup(file)
