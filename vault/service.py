"""The one object that holds what every operation needs, for the server and for cron alike."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from vault.crypto.keyring import Keyring
from vault.crypto.root import read_root_keys
from vault.db.database import Database, Transaction
from vault.db.engine import open_database
from vault.egress.client import Egress
from vault.errors import SetupError, UnavailableError
from vault.logs import describe, get_log
from vault.metrics import Metrics
from vault.recent import Recent
from vault.settings import Settings
from vault.tasks import Tasks

T = TypeVar("T")

RETRY_SECONDS = 1


@dataclass(frozen=True)
class Service:
    settings: Settings
    db: Database
    keyring: Keyring
    egress: Egress
    tasks: Tasks
    clock: Callable[[], float]
    """Seconds since the Unix epoch, which is how every `…_at` is held."""
    metrics: Metrics = field(default_factory=Metrics)
    noted_uses: Recent = field(default_factory=Recent)

    async def write(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        """`Database.write`, safe against a data key that is retired meanwhile."""
        return await self.keyring.with_current_key(partial(self.db.write, work))

    async def write_through_outage(
        self, work: Callable[[Transaction], Awaitable[T]], *, until: float = math.inf
    ) -> T:
        """`write`, tried again and again, for a provider's answer that cannot be had a second time."""
        while True:
            try:
                return await self.write(work)
            except (UnavailableError, SetupError) as error:
                if self.clock() >= until:
                    raise
                get_log().warning("answer_not_stored_yet", **describe(error))
                await asyncio.sleep(RETRY_SECONDS)


def make_egress(settings: Settings) -> Egress:
    proxy = settings.egress_proxy.get_secret_value() if settings.egress_proxy else None
    return Egress(settings.allow_hosts, proxy=proxy)


@asynccontextmanager
async def open_service(
    settings: Settings, *, clock: Callable[[], float] = time.time, metrics: Metrics | None = None
) -> AsyncIterator[Service]:
    """Raises `SetupError` unless the database is set up and the root key opens it."""
    async with open_database(settings, migrate=False) as db:
        keyring = Keyring(db, partial(read_root_keys, settings))
        await keyring.reload()
        service = Service(settings, db, keyring, make_egress(settings), Tasks(), clock, metrics or Metrics())
        try:
            yield service
        finally:
            await service.tasks.drain()
            await service.egress.close()
