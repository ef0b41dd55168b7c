"""Compares a CSV import of users with a plain COPY of the same rows into the same indexed tables.

Every user has an email address, a device, a locale, a time zone and an attribute; one in four has a phone.
"""

import asyncio
import csv
import hashlib
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import psutil

from ray_notify.embedded.stack import ensure_database
from ray_notify.imports.importing import import_users
from ray_notify.model.settings import Settings
from ray_notify.store.backend import Backend, open_backend

GATEWAYS = {"ios": {"provider": "apns", "topic": "com.example.app"}}
TABLES = ("users", "addresses")
LOCALE_TIMEZONES = (("en", "America/New_York"), ("pt-BR", "America/Sao_Paulo"), ("de", "Europe/Berlin"))


def write_users(path: Path, row_count: int) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("id", "email", "phone", "locale", "timezone", "gateway", "token", "name"))
        for n in range(row_count):
            token = hashlib.sha256(b"%d" % n).hexdigest()
            phone = "" if n % 4 else f"+1415{2_000_000 + n // 4}"
            writer.writerow(
                (f"u{n}", f"user{n}@example.com", phone, *LOCALE_TIMEZONES[n % 3], "ios", token, f"Name {n}")
            )


@asynccontextmanager
async def open_temporary_backend(url: str) -> AsyncIterator[Backend]:
    """Open a backend on a new database on the server at `url`, and drop that database afterwards."""
    name = f"imports_{secrets.token_hex(4)}"
    parts = urlsplit(url)
    database_url = f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}"
    admin = await asyncpg.connect(url)
    await admin.execute(f"CREATE DATABASE {name}")
    try:
        settings = Settings.model_validate(
            {"simulate": True, "database_url": database_url, "gateways": GATEWAYS}
        )
        async with open_backend(settings, run_migrations=True) as backend:
            yield backend
    finally:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await admin.close()


async def measure_resources(backend: Backend, operation: Awaitable[Any]) -> dict[str, float]:
    """Measure this process and the pool's Postgres process, which must be local, while `operation` runs."""
    postgres = psutil.Process(await backend.general_pool.fetchval("SELECT pg_backend_pid()"))
    current_process = psutil.Process()
    before = time.perf_counter(), time.process_time(), sum(postgres.cpu_times()[:2])
    task, peak_rss = asyncio.ensure_future(operation), 0
    while not task.done():
        await asyncio.wait([task], timeout=0.1)
        peak_rss = max(peak_rss, current_process.memory_info().rss)
    task.result()
    after = time.perf_counter(), time.process_time(), sum(postgres.cpu_times()[:2])
    names = ("seconds", "python_cpu_seconds", "postgres_cpu_seconds")
    usage = {name: round(end - start, 2) for name, start, end in zip(names, before, after, strict=True)}
    return usage | {"peak_rss_mb": peak_rss >> 20}


def sum_cpu_seconds(usage: dict[str, float]) -> float:
    return usage["python_cpu_seconds"] + usage["postgres_cpu_seconds"]


async def copy_tables(backend: Backend, directory: Path) -> None:
    for table in TABLES:
        await backend.general_pool.copy_to_table(table, source=directory / table)


async def measure_import(url: str, row_count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        csv_path = directory / "users.csv"
        write_users(csv_path, row_count)
        async with open_temporary_backend(url) as backend:
            first_import = await measure_resources(backend, import_users(backend, csv_path))
            second_import = await measure_resources(backend, import_users(backend, csv_path))
            user_count = await backend.general_pool.fetchval("SELECT count(*) FROM users")
            if user_count != row_count:
                raise RuntimeError(f"only {user_count} of {row_count} users were imported")
            for table in TABLES:
                await backend.general_pool.copy_from_table(table, output=directory / table)
            await backend.general_pool.execute(f"TRUNCATE {', '.join(TABLES)} CASCADE")
            copy = await measure_resources(backend, copy_tables(backend, directory))

    return {
        "rows": row_count,
        "import": first_import,
        "import_again": second_import,
        "copy": copy,
        "speed_against_copy": round(copy["seconds"] / first_import["seconds"], 2),
        "speed_against_copy_by_cpu": round(sum_cpu_seconds(copy) / sum_cpu_seconds(first_import), 2),
    }


def benchmark_imports(scale: float, run_count: int) -> dict[str, Any]:
    """Run once at each of two sizes, to show whether memory grows with the file."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ensure_database(Settings(simulate=True, folder=directory)) as url,
    ):
        row_counts = int(2e5 * scale), int(1e6 * scale)
        return {str(row_count): asyncio.run(measure_import(url, row_count)) for row_count in row_counts}
