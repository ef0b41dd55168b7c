"""The released commits, and their installation from Git history into virtual environments."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

# One commit for each format version, oldest first. Append only.
RELEASED_COMMITS = ("1ec7352",)

CHECKOUT = Path(__file__).resolve().parents[2]


class Release(NamedTuple):
    """An installed release, and the environment variables that its processes run with."""

    bin_directory: Path
    environment: dict[str, str]


def run_command(*command, **options):
    """Return the stdout of `command`, or fail with its stderr. `options` are those of subprocess.run."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stderr}"
    return result.stdout


def extract_commit(commit, output_directory):
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"`git archive {commit}` failed in {CHECKOUT}: {archive.stderr.decode().strip()}\n"
            "The upgrade tests need a clone that contains this released commit. "
            "In a shallow clone, run `git fetch --unshallow`.",
            pytrace=False,
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(output_directory)


def install_release(commit, output_directory):
    """Install `commit` for the running interpreter, with the dependency versions that it locked."""
    source, venv = output_directory / "source", output_directory / "venv"
    extract_commit(commit, source)
    uv = Path(sys.executable).with_name("uv")
    run_command(uv, "venv", "--python", sys.executable, venv, cwd=source)
    run_command(uv, "pip", "install", "--python", venv, "--constraint", "requirements.lock", ".", cwd=source)
    return Release(venv / "bin", _build_environment(venv))


def _build_environment(venv):
    """PYTHONPATH could expose the checkout, and PYTHONDONTWRITEBYTECODE would slow every process's start."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return inherited | {"VIRTUAL_ENV": str(venv), "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
