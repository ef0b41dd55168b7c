"""Writes the rows that an import or an audience upload rejects to a CSV file."""

import csv
import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ray_notify.model.errors import InvalidError
from ray_notify.model.formatting import escape_csv_formula

type RejectedRow = tuple[int, str, str]  # the columns of _HEADER

_HEADER = ("line", "id", "reason")


class RejectsFile(ExitStack):
    """A CSV file of rejected rows, which is created at the first one.

    It repeats data from `source_path`, so it gets that file's permissions. Without `source_path` its mode is 0600.
    """

    def __init__(self, path: Path, source_path: Path | None = None) -> None:
        super().__init__()
        self.path = path
        self.row_count = 0
        self.first_reject: str | None = None
        self._source_path = source_path
        self._writer: Any = None
        try:
            if path.exists():
                with path.open("rb") as file:
                    if not file.read(100).decode("utf-8-sig", "ignore").startswith(",".join(_HEADER)):
                        raise InvalidError(f"{path} is not a rejects file: choose another with --rejects")
                path.unlink()
        except OSError as error:
            raise self._build_write_error(error) from None

    def _create_file(self) -> TextIO:
        file = self.enter_context(
            open(self.path, "w", encoding="utf-8-sig", newline="", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        )
        if self._source_path:
            os.fchmod(file.fileno(), self._source_path.stat().st_mode & 0o666)
        return file

    def write_rejects(self, rejects: Iterable[RejectedRow]) -> None:
        try:
            for line, user_id, reason in sorted(rejects):
                if self._writer is None:
                    self._writer = csv.writer(self._create_file())
                    self._writer.writerow(_HEADER)
                    self.first_reject = f"line {line}: {escape_csv_formula(reason)}"
                self._writer.writerow((line, escape_csv_formula(user_id), escape_csv_formula(reason)))
                self.row_count += 1
        except OSError as error:
            raise self._build_write_error(error) from None

    def _build_write_error(self, error: OSError) -> InvalidError:
        return InvalidError(f"cannot write {self.path}: {error.strerror}; choose another with --rejects")
