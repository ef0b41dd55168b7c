"""Limits the size of Ray's logs. Ray rotates some files, but keeps those of every worker, job and session."""

import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

ROTATION_ENV = {"RAY_ROTATION_MAX_BYTES": str(10 * 2**20), "RAY_ROTATION_BACKUP_COUNT": "1"}
_MIN_FILE_BYTES = 4096  # the size that a smaller file counts as, which limits the number of files


def trim_logs(directory: Path, open_paths: Container[Path], max_bytes: int = 256 * 2**20) -> None:
    """Keep the most recently written files that fit in `max_bytes`, and delete or truncate the others."""
    files = []
    for path in directory.resolve().rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                files.append((path, path.stat()))
    for path, status in sorted(files, key=lambda file: -file[1].st_mtime):
        if (size := max(status.st_size, _MIN_FILE_BYTES)) <= max_bytes:
            max_bytes -= size
            continue
        with suppress(FileNotFoundError):
            if path in open_paths:
                os.truncate(path, 0)  # a deleted file would keep growing while it is open
            else:
                path.unlink()


def delete_old_sessions(directory: Path) -> None:
    """Keep the latest session, because its logs say why it ended."""
    for session in sorted(directory.glob("session_[0-9]*"))[:-1]:
        shutil.rmtree(session, ignore_errors=True)
