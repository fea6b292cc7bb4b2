import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.runs import parley

ROOT = Path(__file__).parents[2]


def test_a_wheel_brings_its_recipes_and_their_data_to_an_empty_folder(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    installed, empty = tmp_path / "installed", tmp_path / "empty"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert (installed / "orchestrator/recipes/sentiment.yaml").exists()
    templates = {path.relative_to(ROOT) for path in ROOT.glob("orchestrator/report/**/*.*")}
    assert all((installed / path).exists() for path in templates if path.suffix != ".pyc")

    # Marked, to show that the wheel's copy is the one in use.
    with (installed / "orchestrator/recipes/data/openings.txt").open("a") as prompts:
        prompts.write("One more was\n")
    empty.mkdir()
    done = parley("check", "sentiment", cwd=empty, env=os.environ | {"PYTHONPATH": str(installed)})
    assert "129 rows" in done.stdout
