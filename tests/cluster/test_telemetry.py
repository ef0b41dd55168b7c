"""The content of logs and metrics, without Ray."""

import json
import subprocess
import sys

from ray_notify.cluster.metrics import iter_gateway_samples
from tests.system import wait_until

LOGGING_SCRIPT = """
import asyncio, logging, sys, traceback, warnings
from ray_notify.cluster.logs import configure_logging, redact_exceptions
configure_logging("gateway ios/0")
address, log = sys.argv[1], logging.getLogger("ray_notify.test")

async def fail():
    try:
        {}[address]
    except KeyError as error:
        raise ValueError(address) from error

async def main():
    asyncio.create_task(fail())
    await asyncio.sleep(0)
    with redact_exceptions("a send"):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

log.warning("%s said %s", "ios", OSError(address))
logging.getLogger("library").error(f"to {address}")
warnings.warn(address)
try:
    asyncio.run(main())
except Exception:
    print(traceback.format_exc())
"""


def test_logs_are_json_and_quote_no_exception_or_library():
    result = subprocess.run(
        [sys.executable, "-c", LOGGING_SCRIPT, "ann@example.com"], capture_output=True, text=True
    )
    assert "RedactedError: ExceptionGroup" in result.stdout
    assert "ann@" not in result.stdout + result.stderr
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert len(lines) == 5
    assert (lines[0]["actor"], lines[0]["message"]) == ("gateway ios/0", "ios said OSError")
    (errors,) = (line["errors"] for line in lines if line["message"] == "a send failed")
    assert [error["type"] for error in errors] == ["ExceptionGroup", "ValueError", "KeyError"]
    assert errors[-1]["stack"] == ["<string>:9 fail"]


async def test_latency_runs_from_the_first_due_time_and_counts_only_the_transactional_lane(idle_system):
    system, user = idle_system, await idle_system.create_user("ios")
    await system.send_notification(user, "transactional")
    await system.backend.general_pool.execute(
        "UPDATE queue SET expires_at = expires_at - interval '31 seconds'"
    )
    await system.send_notification(user, "marketing")
    await system.send_notification(user, "ride")
    await system.start_tasks()
    gateway = system.gateways["ios", 0]
    await wait_until(lambda: gateway.get_status()["outcomes"].get("accepted") == 3)
    buckets = {
        labels["le"]: count
        for _, labels, count in iter_gateway_samples(gateway.get_status())
        if "le" in labels
    }
    assert (buckets["30"], buckets["60"], buckets["+Inf"]) == (1, 2, 2)
