"""The examples, and the code in the manual. The blocks of one page run in order, as one program."""

import os
import re
import subprocess
import sys

import pytest

from .support.helpers import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.fixture
def run(s3, tmp_path):
    def run(*arguments, program=sys.executable):
        environment = os.environ | {"AWS_ENDPOINT_URL": s3.url}
        done = subprocess.run([program, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(run, page):
    # Top-level await, as in a notebook or `python -m asyncio`.
    runner = """if True:
        import ast, asyncio, sys
        pending = eval(compile(sys.argv[1], "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
        pending and asyncio.run(pending)
        print("ended")
    """
    assert run("-c", runner, "\n".join(BLOCK.findall(page.read_text()))).endswith("ended\n")
    if page.name == "cli.md":
        commands = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
        shown = run("-ec", f'aiocontainer() {{ "$0" -m aiocontainer "$@"; }}\n{commands}', sys.executable, program="sh")
        assert "lost: record 'model.bias'" in shown


def test_the_service(run):
    downloaded, whole, cut, stored = run(ROOT / "examples/service.py").splitlines()
    assert (downloaded, stored) == ("downloaded 4194304 weights", "stored: whole.tfrecord")
    assert whole.endswith('200 {"records": 1000}')
    assert "400 <stream>, record" in cut


@pytest.mark.parametrize("arguments", [[], ["s3://bucket/demo.pt"]])
def test_the_demo(run, arguments):
    assert "all 16 tensors are identical" in run(ROOT / "examples/demo.py", *arguments)


@pytest.mark.hub
def test_gpt2_through_s3(run):
    assert run(ROOT / "examples/gpt2_to_s3.py", "bucket").count("all 160 tensors are identical") == 3


def test_jpeg_augmentation_resumes(run):
    assert "the 8 batches after resuming are identical" in run(ROOT / "examples/augment_jpegs.py")


def test_training_that_is_killed_ends_with_the_same_weights(run, s3, key):
    script, environment = ROOT / "examples/train_and_resume.py", os.environ | {"AWS_ENDPOINT_URL": s3.url}
    command = [sys.executable, script, f"s3://bucket/{key}/killed"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as training:
        assert any(line.startswith("saved step 160") for line in training.stdout)
        training.kill()
    resumed, unbroken = run(*command[1:]).splitlines(), run(script, f"s3://bucket/{key}/unbroken").splitlines()
    assert 160 <= int(resumed[0].removeprefix("resumed at step ")) < 380
    assert resumed[-1] == unbroken[-1]
    assert unbroken[-1].startswith("after 384 steps")
