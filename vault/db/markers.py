"""Facts about the whole installation, each with the time it was last set."""

from enum import StrEnum

from sqlalchemy import bindparam, select

from vault.db.database import Database, Transaction
from vault.db.tables.keys import markers

FIND_MARKER = select(markers.c.set_at).where(markers.c.id == bindparam("marker"))
_CLEAR = markers.delete().where(markers.c.id == bindparam("marker"))


class Marker(StrEnum):
    PAUSED = "paused"
    """The database was restored, so its refresh tokens may be spent or still in use elsewhere."""
    ROTATED = "rotated"
    """`rotate`, or the same work in a server, last came to its end."""
    RESEALING = "resealing"
    """A data key has been made, and secrets are still being moved to it."""


async def find_marker(db: Database, marker: Marker) -> float | None:
    """When it was set, if it is."""
    rows = await db.lookup(FIND_MARKER, marker=marker.value)
    return rows[0]["set_at"] if rows else None


async def is_paused(db: Database) -> bool:
    return await find_marker(db, Marker.PAUSED) is not None


async def set_marker(tx: Transaction, marker: Marker, now: float) -> None:
    await tx.lock(f"marker {marker}")
    await clear_marker(tx, marker)
    await tx.insert(markers, {"id": marker.value, "set_at": now})


async def clear_marker(tx: Transaction, marker: Marker) -> bool:
    """Returns whether it was set."""
    return await tx.run(_CLEAR, marker=marker.value) > 0
