"""Creates private directories and files, and short paths for the sockets in them."""

import base64
import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from ray_notify.model.errors import UnavailableError


def create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)


def write_private_file(path: Path, text: str) -> None:
    """Replace the file atomically, so that no reader sees partial content."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.touch(mode=0o600)
    temporary_path.write_text(text)
    temporary_path.replace(path)


def get_user_directory() -> Path:
    """Return the directory that this user's instances share, for short paths and port locks."""
    directory = Path(f"/tmp/ray-notify-{os.geteuid()}")  # not TMPDIR, whose path may be long
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise UnavailableError(f"{directory} is not a private directory of this user: remove it")
    return directory


def get_short_path(directory: Path) -> Path:
    """A socket's path is limited to about 100 bytes, so sockets are reached through a symlink to `directory`."""
    digest = hashlib.sha256(os.fsencode(directory)).digest()
    return get_user_directory() / base64.b32encode(digest[:5]).decode().lower()


def create_short_symlink(directory: Path) -> None:
    with suppress(FileExistsError):
        get_short_path(directory).symlink_to(directory)
