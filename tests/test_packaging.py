"""The package as users get it: built, and installed in an environment of its own that has no torch."""

import os
import shutil
import subprocess
import sys

import pytest

from .support.helpers import ROOT, SAMPLES

pytestmark = pytest.mark.install


def run(*command, cwd, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A repository of the working tree's package, and an empty environment."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(ROOT / "aiocontainer", folder / "source/aiocontainer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder / "source")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "source"]:
        run("git", *identity, *arguments, cwd=folder / "source")
    run(os.environ.get("USERS_PYTHON", sys.executable), "-m", "venv", "--without-pip", "env", cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_with_no_torch(place, s3, key, origin):
    python, command = place / "env/bin/python", place / "env/bin/aiocontainer"
    pip, package = (sys.executable, "-m", "pip", "--python", python), f"git+{(place / 'source').as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=place)
        (package,) = place.glob("*.whl")
    run(*pip, "uninstall", "-y", "aiocontainer", cwd=place)
    run(*pip, "install", "--no-compile", package, cwd=place)
    assert "torch" not in run(*pip, "list", cwd=place)
    assert run(python, "-c", "import aiocontainer; print(aiocontainer.__file__)", cwd=place).startswith(f"{place}/env")

    url, remote = f"s3://bucket/{key}", {"cwd": place, "AWS_ENDPOINT_URL": s3.url}
    assert "identical" in run(python, ROOT / "examples/demo.py", url, **remote)
    assert run(command, "verify", url, **remote).endswith("1 sound\n")
    run(command, "convert", SAMPLES / "state_dict.pt", f"{url}.safetensors", **remote)
    assert run(command, "diff", SAMPLES / "state_dict.pt", f"{url}.safetensors", **remote).startswith("0 differences")
    assert run(command, "cat", ROOT / "tests/data/tfrecord/examples.tfrecord", "-n", "1", cwd=place).startswith("{")

    if origin == "wheel":
        shutil.copy(ROOT / "tests/support/typed_usage.py", place)
        run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed_usage.py", cwd=place)
