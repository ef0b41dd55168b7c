import subprocess

import pytest

from ray_notify.analytics.file_store import create_file_store
from ray_notify.embedded.stack import ensure_database
from ray_notify.model.settings import Settings


def start_database(settings):
    with ensure_database(settings):
        pass


def store_parquet_file(settings):
    """With external servers, Parquet files are the only content of the state directory."""
    create_file_store(settings).put_file("day/events.parquet", settings.folder / "notify.toml")


@pytest.mark.parametrize("write_state", [start_database, store_parquet_file])
@pytest.mark.parametrize("root_exists", [False, True])
def test_git_adds_nothing_from_the_state_directory(tmp_path, write_state, root_exists):
    settings = Settings(folder=tmp_path, simulate=True)
    (tmp_path / "notify.toml").write_text("simulate = true")
    if root_exists:  # as an earlier release left it
        settings.state_dir.mkdir(parents=True)
    write_state(settings)
    assert any(path.is_file() for path in settings.state_dir.rglob("*"))
    git = ["git", "-C", tmp_path, "-c", "core.excludesFile=/dev/null"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "add", "."], check=True)
    assert subprocess.check_output([*git, "ls-files"], text=True) == "notify.toml\n"
