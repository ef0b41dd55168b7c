"""An event that ends a loop's sleep early."""

import asyncio

_MIN_TIMEOUT_SECONDS = 0.001


class WakeEvent:
    """For one waiter. If `set` is called while the waiter is busy, its next wait returns at once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.set, self.clear = self._event.set, self._event.clear

    async def wait_and_clear(self, timeout: float) -> None:
        if self._event.is_set():
            await asyncio.sleep(0)
        else:
            timer = asyncio.get_running_loop().call_later(max(timeout, _MIN_TIMEOUT_SECONDS), self.set)
            try:
                await self._event.wait()
            finally:
                timer.cancel()
        self._event.clear()
