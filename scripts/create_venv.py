"""Creates `.venv`, with uv in it, on the Python version in `.python-version`.

The Makefile runs this with the machine's default interpreter, so it uses only the standard library, and syntax
that older versions accept.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
LOCK_FILE = ROOT / "requirements.lock"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
HINT = "name another interpreter with `make PYTHON=/path/to/python`"
# The product's installer, whose imports come from the checkout because nothing is installed yet.
INSTALLER = """
import sys
from ray_notify.embedded.programs import install_package
print(install_package(sys.argv[1]))
"""
INSTALLER_PYTHON_VERSION = (3, 11)
INSTALLER_REQUIREMENTS = ("filelock", "platformdirs", "py-rattler")
INSTALLER_PATH = os.pathsep.join([str(ROOT), str(ROOT / "packages" / "client")])


def install_packages(bin_directory: Path, *names: str) -> None:
    python = str(bin_directory / "python")
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *names], env={**os.environ, "PIP_CONSTRAINT": LOCK_FILE.as_uri()}, check=True)


def find_installed_python(bin_directory: Path) -> str:
    """The interpreter's path, or an empty string. Ray has no wheel for a free-threaded build."""
    if sysconfig.get_config_var("LDVERSION") == PYTHON_VERSION:
        return sys.executable
    uv = str(bin_directory / "uv")
    command = [uv, "python", "find", "--system", "--no-project", f"{PYTHON_VERSION}+gil"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def install_conda_python(bin_directory: Path) -> str:
    if sys.version_info[:2] < INSTALLER_PYTHON_VERSION:
        sys.exit(
            f"error: Python {PYTHON_VERSION} is not installed, and fetching it needs Python 3.11 or later: {HINT}"
        )
    install_packages(bin_directory, *INSTALLER_REQUIREMENTS)
    prefix = subprocess.check_output(
        [str(bin_directory / "python"), "-c", INSTALLER, f"python-gil={PYTHON_VERSION}"],
        env={**os.environ, "PYTHONPATH": INSTALLER_PATH},
        text=True,
    )
    return str(Path(prefix.strip(), "bin", "python"))


def create_venv(directory: Path) -> None:
    with TemporaryDirectory(prefix="ray-notify-tools-") as tools_directory:
        venv.create(tools_directory, symlinks=True, with_pip=True)
        bin_directory = Path(tools_directory, "bin")
        install_packages(bin_directory, "uv")
        # Resolved, because the interpreter may be a link inside the directory that `--clear` deletes.
        python = os.path.realpath(find_installed_python(bin_directory) or install_conda_python(bin_directory))
        print(f"Creating {directory.name} with {python}", file=sys.stderr)
        uv = [str(bin_directory / "uv"), "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", python, directory], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--python", directory, "--constraint", LOCK_FILE.name, "uv"],
            cwd=ROOT,
            check=True,
        )


if __name__ == "__main__":
    try:
        create_venv(ROOT / ".venv")
    except subprocess.CalledProcessError:
        sys.exit(f"error: cannot create .venv; the cause is above. Delete .venv if it is damaged, or {HINT}")
