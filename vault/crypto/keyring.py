"""The unwrapped keys, and everything that is done with them.

    root key
      wraps data keys, one of them active: they seal the `sealed` column of a row
      wraps the MAC key: it vouches for rows that grant access, and makes fingerprints

A row's value is JSON, sealed under its table's name, its key's ID, and the stored strings of the
columns in the table's `info["bound"]`. Moved to any other row, it does not open.
"""

import hmac
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from operator import call, itemgetter
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Table, select

from vault.crypto.root import RootKey
from vault.crypto.sealing import KEY_BYTES, SealingKey, frame
from vault.db.database import ConstraintError, Database
from vault.db.statements import Row
from vault.db.tables.keys import keys
from vault.errors import SetupError, UnavailableError
from vault.secret import Secret

T = TypeVar("T")

DATA, MAC = "data", "mac"
# How soon a writer moves to a new data key, which lets a rotation finish under load.
# Safety does not depend on it: see `sealed_columns`.
RELOAD_SECONDS = 1

ALL_KEYS = select(keys).order_by(keys.c.id)

_encoder = msgspec.json.Encoder(enc_hook=Secret.reveal)


@cache
def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=call)


def new_key_row(root: RootKey, *, purpose: str, key_id: int, now: float) -> dict[str, Any]:
    wrapped = root.wrap(os.urandom(KEY_BYTES), purpose=purpose, key_id=key_id)
    return {
        "id": key_id,
        "purpose": purpose,
        "is_active": True,
        "root_id": root.id,
        "wrapped": wrapped,
        "created_at": now,
    }


def get_root(roots: Sequence[RootKey], key_row: Row) -> RootKey:
    for root in roots:
        if root.id == key_row["root_id"]:
            return root
    raise SetupError(
        "This is not the root key that the database was sealed with. "
        "Check MCP_VAULT_ROOT_KEY_FILE or MCP_VAULT_ROOT_KEY. Nothing was changed."
    )


class Keyring:
    def __init__(self, db: Database, read_roots: Callable[[], Sequence[RootKey]]) -> None:
        """Call `reload` before anything else. `read_roots` is called whenever a key is new."""
        self._db = db
        self._read_roots = read_roots
        self._data_keys: dict[int, SealingKey] = {}
        self._created_at: dict[int, float] = {}
        self._mac_key = b""
        self._loaded_at = 0.0
        self.active_id = 0

    async def reload(self) -> None:
        try:
            await self._read_keys()
        except SetupError:
            # The root may have been rotated between reading the rows and reading its file.
            await self._read_keys()

    def load(self, key_rows: Sequence[Row], *, at_least: int = 0) -> None:
        """Retired keys stay in memory, for a row that was read just before it was resealed.

        A database can be restored under a running process. An older key is then active again, and an
        ID that is known here may be given to another key.
        """
        active_id = at_least
        for row in key_rows:
            if row["purpose"] == MAC:
                self._mac_key = self._mac_key or self._unwrap(row)
                continue
            if self._created_at.get(row["id"]) != row["created_at"]:
                self._data_keys[row["id"]] = SealingKey(self._unwrap(row))
                self._created_at[row["id"]] = row["created_at"]
            if row["is_active"]:
                active_id = max(active_id, row["id"])
        if not (self._mac_key and active_id):
            raise SetupError("The database holds no keys. Check the settings, or run `mcp-vault init`.")
        self.active_id, self._loaded_at = active_id, time.monotonic()

    async def with_current_key(self, write: Callable[[], Awaitable[T]]) -> T:
        """Runs a `write` that seals, and again if the key that it used has been retired."""
        if time.monotonic() - self._loaded_at > RELOAD_SECONDS:
            self._loaded_at = time.monotonic()
            await self.reload()
        while True:
            used = self.active_id
            try:
                return await write()
            except ConstraintError:
                await self.reload()
                if self.active_id == used:
                    raise

    def seal(self, table: Table, row: Row, value: object) -> dict[str, Any]:
        """The `key_id` and `sealed` columns that hold `value` for `row`."""
        sealed = self._data_keys[self.active_id].seal(
            _encoder.encode(value), _context(table, row, self.active_id)
        )
        return {"key_id": self.active_id, "sealed": sealed}

    async def open(self, table: Table, row: Row, kind: type[T]) -> T:
        """Raises `TamperedError`. With `msgspec.Raw` as the kind, the value can be resealed unread."""
        if row["key_id"] not in self._data_keys:
            await self.reload()
        return self.open_loaded(table, row, kind)

    def open_loaded(self, table: Table, row: Row, kind: type[T]) -> T:
        """`open`, with the keys that are loaded already."""
        key = self._data_keys.get(row["key_id"])
        if key is None:
            # The foreign key held when the row was read, so it has been resealed since.
            raise UnavailableError("The vault's keys changed during this call. Try again.")
        plaintext = key.open(row["sealed"], _context(table, row, row["key_id"]))
        value: T = _decoder(kind).decode(plaintext)  # type: ignore[arg-type]
        return value

    def mac(self, purpose: str, *parts: str) -> bytes:
        return hmac.digest(self._mac_key, frame((purpose, *parts)), "sha256")

    def derive_key(self, purpose: str, *parts: str) -> SealingKey:
        """For a value that a client carries, which no rotation could reseal."""
        return SealingKey(self.mac("derived key", purpose, *parts))

    async def _read_keys(self) -> None:
        before = self.active_id
        key_rows = await self._db.lookup(ALL_KEYS)
        # If another reload has overtaken this one, these rows may be the older.
        self.load(key_rows, at_least=0 if self.active_id == before else self.active_id)

    def _unwrap(self, row: Row) -> bytes:
        return get_root(self._read_roots(), row).unwrap(
            row["wrapped"], purpose=row["purpose"], key_id=row["id"]
        )


def _context(table: Table, row: Row, key_id: int) -> tuple[str, ...]:
    prefix, read_bound = _binding(table, key_id)
    return prefix + read_bound(row)


@cache
def _binding(table: Table, key_id: int) -> tuple[tuple[str, str], Callable[[Row], tuple[str, ...]]]:
    """Every table binds at least two columns, so the getter gives a tuple."""
    return (str(table.name), str(key_id)), itemgetter(*table.info["bound"])
