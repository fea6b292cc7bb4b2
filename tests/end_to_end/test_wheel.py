import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("actors", "orchestrator", "parley")
SCRIPT = """
import parley
run = parley.train("guess", run={"steps": 2, "in_process": True}, rewards={"one": lambda p, r: 1})
print(parley.__file__, [step.get("reward/one") for step in run.metrics])
"""


def files(folder):
    found = (path for package in PACKAGES for path in (folder / package).rglob("*.*"))
    return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}


def test_an_installed_wheel_trains_a_recipe_from_the_command_and_from_python(tmp_path):
    """In an environment that borrows our dependencies, and cannot see the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    venv.create(home := tmp_path / "venv")
    python, (installed,) = home / "bin/python", home.glob("lib/*/site-packages")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    install = ["install", "--no-deps", "--no-compile", "--no-index", *tmp_path.glob("*.whl")]
    run(sys.executable, "-m", "pip", "--python", python, *install)
    (installed / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert files(ROOT) | {Path("parley/py.typed")} <= files(installed)

    run(home / "bin/parley", "train", "guess", "run.steps=1", "run.in_process=true")
    assert run(python, "-c", SCRIPT).endswith(f"{installed}/parley/__init__.py [None, 1.0]\n")
    config = (tmp_path / "runs/guess/config.yaml").read_text()
    assert f"{installed}/orchestrator/recipes/guess.py" in config
