"""Installs programs from conda-forge, once for each user.

`scripts/create_venv.py` obtains Python with `install_package`, so this module and its imports also run on the
machine's default interpreter, which may be any from 3.11 on.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import site_cache_path, user_cache_path

from ray_notify.model.errors import UnavailableError

POSTGRES_SPEC = "postgresql=18"
REDIS_SPEC = "redis-server=8"


def get_cache_directory() -> Path:
    if directory := os.environ.get("RAY_NOTIFY_CACHE_DIR"):
        return Path(directory).resolve()
    # The unprivileged user that Postgres runs as cannot read root's home.
    return site_cache_path("ray-notify") if os.geteuid() == 0 else user_cache_path("ray-notify")


def install_package(spec: str) -> Path:
    """Return the prefix that holds the conda package `spec`, with its programs in `bin/`."""
    prefix = _get_prefix(spec)
    if not _get_install_marker(prefix).exists():
        print(f"Installing {spec} from conda-forge into {prefix}", file=sys.stderr)
        # A subprocess keeps the solver's memory and threads out of this process, and can have its own umask.
        command = [sys.executable, "-P", "-m", __name__, spec]
        result = subprocess.run(command, umask=0o022, capture_output=True, text=True, check=False)
        if not _get_install_marker(prefix).exists():
            raise UnavailableError(
                f"cannot install {spec} from conda-forge: {' '.join(result.stderr.split())}"
            )
    return prefix


def _get_prefix(spec: str) -> Path:
    escaped_spec = re.sub(r"[^\w.=-]", lambda match: f"_{ord(match[0]):x}", spec)
    return get_cache_directory() / escaped_spec.replace("=", "-")


def _get_install_marker(prefix: Path) -> Path:
    return prefix / ".installed"


async def _download_package(spec: str) -> None:
    import rattler

    prefix, downloads = _get_prefix(spec), get_cache_directory() / "downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(downloads / "lock"):
        if _get_install_marker(prefix).exists():
            return
        shutil.rmtree(prefix, ignore_errors=True)  # files of an interrupted install
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=downloads / "packages", execute_link_scripts=False, show_progress=False
        )
        _get_install_marker(prefix).touch()


if __name__ == "__main__":
    try:
        asyncio.run(_download_package(sys.argv[1]))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(str(error))
