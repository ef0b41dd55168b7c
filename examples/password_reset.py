"""Five clicks on "reset my password" send three emails.

Each request has a new link, so none is deduplicated. The last two are suppressed by the throttle of the template's
category, which counts per user and template and ignores the params. The starter's notify.toml sets it:

    [categories.account]
    lane = "transactional"
    throttle = "3/hour"

With a key of scope `send` in NOTIFY_KEY:

    python examples/password_reset.py http://127.0.0.1:8000 ana@example.com
"""

import asyncio
import os
import secrets
import sys

from ray_notify_client import AsyncClient


async def send_reset_link(notify: AsyncClient, email: str) -> str:
    link = f"https://example.com/reset?token={secrets.token_urlsafe()}"
    return (await notify.send(to={"email": email}, template="password_reset", params={"link": link})).id


async def wait_for_outcome(notify: AsyncClient, id: str) -> str:
    async with asyncio.timeout(30):
        while (status := await notify.notification(id)).state == "queued":
            await asyncio.sleep(0.05)
    return status.reason or status.state


async def main(url: str, email: str) -> None:
    async with AsyncClient(url, os.environ["NOTIFY_KEY"]) as notify:
        for click in range(1, 6):
            print(f"Click {click}: {await wait_for_outcome(notify, await send_reset_link(notify, email))}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
