import json

import pytest

from actors.errors import InputError
from actors.work import Work
from orchestrator.config.schema import SftConfig
from orchestrator.run import sizes
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.timeline import Timeline


def test_one_run_at_a_time_uses_a_folder(tmp_path):
    with RunFolder.open(str(tmp_path)), pytest.raises(InputError, match="another run is using"):
        RunFolder.open(str(tmp_path)).__enter__()
    with RunFolder.open(str(tmp_path)) as folder:
        assert folder.path == tmp_path


def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its config\.yaml"):
        RunFolder.open(str(tmp_path)).__enter__()
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


@pytest.mark.parametrize(("step", "kept"), [(1, [1, 1]), (9, [1, 1, 2]), (0, [])])
def test_rewinding_removes_later_steps_and_a_torn_line(tmp_path, step, kept):
    with RunFolder.open(str(tmp_path)) as folder:
        (tmp_path / "samples.jsonl").write_text('{"step": 1}\n{"step": 1}\n{"step": 2}\n{"ste')
        folder.rewind(step)
        assert [record["step"] for record in folder.records("samples.jsonl")] == kept


def test_a_scaled_size_holds_until_the_config_names_another(tmp_path):
    with RunFolder.open(str(tmp_path)) as folder:
        sizes.remember(folder, SftConfig(workers=1), {"model": 4})
        assert sizes.recall(folder, SftConfig(workers=1)) == {"model": 4}
        assert sizes.recall(folder, SftConfig(workers=2)) == {"model": 2}
        sizes.remember(folder, SftConfig(workers=2), {"model": 3})
        assert sizes.recall(folder, SftConfig(workers=2, sequence_parallel=2)) == {"model": 2}


def test_the_trace_is_whole_json_after_every_step_and_across_a_resume(tmp_path):
    for count in (1, 2):
        timeline = Timeline(tmp_path / "trace.json")
        with timeline.phase("train"):
            timeline.worked("policy", [Work(1.5)])
        assert timeline.drain()["time/role/policy"] == 1.5
        events = json.loads((tmp_path / "trace.json").read_text())
        assert [event["name"] for event in events if event["ph"] == "X"] == ["train"] * count
