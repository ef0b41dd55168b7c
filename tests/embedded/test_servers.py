"""Embedded Postgres and Redis, package installation and the limits on Ray's logs."""

import os
import pwd
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psutil
import pytest
import redis

from ray_notify.embedded import programs
from ray_notify.embedded.postgres import Postgres
from ray_notify.embedded.processes import is_alive
from ray_notify.embedded.ray_logs import delete_old_sessions, trim_logs
from ray_notify.embedded.redis import Redis
from ray_notify.embedded.stack import ensure_database, read_runtime_info
from ray_notify.model.errors import UnavailableError
from ray_notify.model.settings import Settings
from tests.embedded.support import LONG_PATH, fetch_value


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres") / LONG_PATH) as server:
        yield server


def test_postgres_is_durable_and_private(postgres):
    names = ("fsync", "synchronous_commit", "full_page_writes", "server_encoding", "listen_addresses")
    assert [fetch_value(postgres.url, f"SHOW {name}") for name in names] == ["on", "on", "on", "UTF8", ""]
    assert fetch_value(postgres.url, "SELECT 'B' < 'a'") is True
    assert stat.S_IMODE(postgres.directory.stat().st_mode) == 0o700
    assert 0 not in psutil.Process(postgres.pid).uids()


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_postgres_keeps_its_data_and_url(postgres, stop_method):
    url, old_processes = postgres.url, postgres.list_processes()
    assert len(old_processes) > 1
    fetch_value(url, f"CREATE TABLE after_{stop_method} AS SELECT 'żółć' AS word")
    if stop_method == "kill":
        os.kill(postgres.pid, signal.SIGKILL)
        os.waitid(os.P_PID, postgres.pid, os.WEXITED | os.WNOWAIT)
    else:
        postgres.stop_server()
    assert not postgres.is_running
    postgres.start_server()
    assert not any(map(is_alive, old_processes))
    assert fetch_value(url, f"SELECT word FROM after_{stop_method}") == "żółć"


def test_stopping_ignores_an_unrelated_process_in_the_data_directory(postgres):
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, cwd=postgres.directory / "data"
    ) as unrelated_process:
        postgres.stop_server()
        postgres.start_server()
        assert unrelated_process.poll() is None


def test_postgres_logs_no_values(postgres):
    fetch_value(postgres.url, "CREATE TABLE people (email text PRIMARY KEY)")
    with pytest.raises(asyncpg.UniqueViolationError):
        fetch_value(postgres.url, "INSERT INTO people VALUES ('a@example.com'), ('a@example.com')")
    assert "people_pkey" in postgres.log_path.read_text()
    assert "a@example.com" not in postgres.log_path.read_text()


def test_a_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "data").mkdir(mode=0o700)
    with pytest.raises(UnavailableError, match=r"postgres did not start: .*postgresql\.conf"):
        Postgres(tmp_path).start_server()


def test_redis_never_evicts_and_is_empty_after_a_restart(tmp_path):
    with Redis(tmp_path / LONG_PATH) as server, redis.from_url(server.url, decode_responses=True) as client:
        assert client.config_get("maxmemory-policy", "port") == {
            "maxmemory-policy": "noeviction",
            "port": "0",
        }
        client.set("key", 1)
        server.stop_server()
        server.start_server()
        assert client.get("key") is None


def test_concurrent_commands_start_the_database_one_at_a_time(tmp_path):
    settings = Settings(folder=tmp_path, simulate=True)
    has_started = threading.Event()

    def count_keys():
        has_started.set()
        with ensure_database(settings) as url:
            return fetch_value(url, "SELECT count(*) FROM keys")

    with ThreadPoolExecutor() as pool, ensure_database(settings) as url:
        second = pool.submit(count_keys)
        has_started.wait()
        fetch_value(url, "CREATE TABLE keys AS SELECT 1")
        assert read_runtime_info(settings) is None
    assert second.result() == 1
    assert Postgres(settings.state_dir / "postgres").list_processes() == []


def test_an_external_database_starts_nothing(tmp_path):
    settings = Settings(folder=tmp_path, simulate=True, database_url="postgresql:///theirs")
    with ensure_database(settings) as url:
        assert url == "postgresql:///theirs"
    assert list(tmp_path.iterdir()) == []


UNPRIVILEGED_USER_SCRIPT = """
import os, subprocess, sys
from pathlib import Path
from ray_notify.embedded import programs
from ray_notify.embedded.postgres import Postgres
from ray_notify.embedded.redis import Redis
import psutil

if os.geteuid() == 0:  # after the imports, because the interpreter may be in root's home
    os.setgroups([])
    os.setgid(int(sys.argv[1]))
    os.setuid(int(sys.argv[1]))
with Postgres(Path("postgres")) as postgres, Redis(Path("redis")) as redis:
    psql = programs.install_package(programs.POSTGRES_SPEC) / "bin" / "psql"
    subprocess.run([psql, "-XAtc", "SELECT 6 * 7", postgres.url], check=True)
    print(*(psutil.Process(server.pid).uids().real for server in (postgres, redis)))
"""


def test_an_unprivileged_user_runs_the_servers():
    user = os.geteuid() or pwd.getpwnam("daemon").pw_uid
    programs.install_package(programs.POSTGRES_SPEC)
    programs.install_package(programs.REDIS_SPEC)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, user, -1)
        Path(home, "ray-notify").symlink_to(programs.get_cache_directory())
        env = os.environ | {"HOME": home, "XDG_CACHE_HOME": home}
        output = subprocess.check_output(
            [sys.executable, "-c", UNPRIVILEGED_USER_SCRIPT, str(user)], cwd=home, env=env
        )
    assert output.split() == [b"42", b"%d" % user, b"%d" % user]


def test_a_malformed_package_spec_gives_a_one_line_error():
    with pytest.raises(UnavailableError, match=r"^cannot install redis-server\[ from conda-forge: [^\n]+$"):
        programs.install_package("redis-server[")


def test_logs_over_max_bytes_are_deleted_oldest_first(tmp_path):
    for age, name in enumerate(["newest", "newer", "open", "oldest"]):
        (tmp_path / name).write_bytes(b"x" * 10_000)
        os.utime(tmp_path / name, (0, 1000 - age))
    trim_logs(tmp_path, {tmp_path / "open"}, max_bytes=25_000)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes == {"newest": 10_000, "newer": 10_000, "open": 0}


def test_only_the_latest_session_is_kept(tmp_path):
    for name in ("session_2026-12-31_1", "session_2027-01-01_1", "home"):
        (tmp_path / name / "logs").mkdir(parents=True)
    delete_old_sessions(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"session_2027-01-01_1", "home"}
