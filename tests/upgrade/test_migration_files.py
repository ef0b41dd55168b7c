"""A database never applies a migration twice, so an edit to a released one would reach only new databases."""

import pytest

from tests.upgrade.releases import CHECKOUT, RELEASED_COMMITS, extract_commit


def read_migrations(source_directory):
    paths = (source_directory / "ray_notify").glob("**/migrations/*.sql")
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("commit", RELEASED_COMMITS)
def test_released_migrations_are_byte_identical(commit, tmp_path):
    extract_commit(commit, tmp_path)
    released, current = read_migrations(tmp_path), read_migrations(CHECKOUT)
    assert "0001_core.sql" in released
    assert [name for name, content in sorted(released.items()) if current.get(name) != content] == []
