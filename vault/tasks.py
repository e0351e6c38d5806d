"""Work that belongs to the process and not to a request.

A caller that leaves does not cancel it, and shutdown waits for it.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar

from vault.logs import describe, get_log

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[Any]] = {}

    def once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        """Starts `work`, or joins the task already running under `key`. Await it through `shield`."""
        task = self._running.get(key)
        if task is None or task.done():
            task = self._running[key] = asyncio.create_task(work())
            task.add_done_callback(lambda done: self._forget(key, done))
        return task

    async def drain(self) -> None:
        while self._running:
            await asyncio.wait(self._running.values())

    def _forget(self, key: Hashable, task: asyncio.Task[Any]) -> None:
        if self._running.get(key) is task:
            del self._running[key]
        if not task.cancelled() and (error := task.exception()):
            get_log().error("background_task_failed", **describe(error))
