"""Loads named SQL statements from `sql/` and Lua scripts from `lua/`."""

import re
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent


class Queries:
    """The statements of `sql/FILE.sql`, as attributes. Each begins at a `-- name: NAME` line."""

    def __init__(self, file_stem: str) -> None:
        text = (_PACKAGE_DIRECTORY / "sql" / f"{file_stem}.sql").read_text(encoding="utf-8")
        _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
        self.__dict__.update(zip(parts[::2], parts[1::2], strict=True))

    def __getattr__(self, name: str) -> str:
        raise AttributeError(f"no query named {name}")


@cache
def load_lua_script(name: str) -> str:
    return (_PACKAGE_DIRECTORY / "lua" / f"{name}.lua").read_text(encoding="utf-8")
