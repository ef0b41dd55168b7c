"""A user's machine: Python 3.15 and no other, empty caches, and a clone of this checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ray_notify.embedded import programs

ROOT = Path(__file__).parents[2]
DEFAULT_PYTHON_VERSION = "3.15"
UV = Path(sys.executable).with_name("uv")
# Each of these would lead uv or Python to this checkout's interpreter or code.
INHERITED_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHON", "UV_PYTHON", "MAKEFLAGS")


class Machine:
    def __init__(self, directory):
        self.directory, self.bin_directory = directory, directory / "bin"
        self.cache_directory, self.clone_directory = directory / "cache", directory / "clone"
        self.git_url = f"git+{self.clone_directory.as_uri()}"
        self.environment = {
            name: value for name, value in os.environ.items() if name not in INHERITED_VARIABLES
        } | {
            "PATH": str(self.bin_directory),
            "RAY_NOTIFY_CACHE_DIR": str(self.cache_directory),
            "PIP_CACHE_DIR": str(directory / "pip-cache"),
            "UV_CACHE_DIR": str(directory / "uv-cache"),
            "UV_PYTHON_INSTALL_DIR": str(directory / "uv-pythons"),
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_TOOL_DIR": str(directory / "uv-tools"),
            "UV_TOOL_BIN_DIR": str(self.bin_directory),
        }

    def run_command(self, command, directory=None):
        """Returns the shell command's stdout. It runs outside the clone unless `directory` says otherwise."""
        result = subprocess.run(
            ["bash", "-c", command],
            cwd=directory or self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result.stdout


def find_default_python():
    command = [UV, "python", "find", "--system", "--no-project", DEFAULT_PYTHON_VERSION]
    installed = subprocess.run(command, cwd="/", capture_output=True, text=True).stdout.strip()
    return installed or programs.install_package(f"python-gil={DEFAULT_PYTHON_VERSION}") / "bin/python"


def link_programs_except_python(bin_directory):
    bin_directory.mkdir()
    for directory in map(Path, os.defpath.split(os.pathsep)):
        for program in directory.iterdir():
            link = bin_directory / program.name
            if not (program.name.startswith(("python", "pypy", "pip", "uv")) or link.is_symlink()):
                link.symlink_to(program)
    (bin_directory / "python3").symlink_to(Path(find_default_python()).resolve())


def commit_working_tree(repository):
    """Copy the checkout to `repository` with its uncommitted changes, which `git clone` would leave out."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)


@pytest.fixture(scope="session")
def machine():
    with TemporaryDirectory(prefix="ray-notify-install-", dir="/tmp") as directory:
        os.chmod(directory, 0o755)  # under root, Postgres runs from this cache as `nobody`
        machine = Machine(Path(directory).resolve())
        link_programs_except_python(machine.bin_directory)
        commit_working_tree(machine.clone_directory)
        yield machine
