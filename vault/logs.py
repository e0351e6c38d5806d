"""Structured logs: one JSON object a line, on standard error.

A line is built from chosen fields. An exception's text is never one of them, since a library may
quote a header or a query parameter there.
"""

import asyncio
import logging
import os
import select
import time
import traceback
from contextlib import suppress
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from vault.errors import VaultError


def get_log() -> FilteringBoundLogger:
    log: FilteringBoundLogger = structlog.get_logger()
    return log


def describe(error: BaseException) -> dict[str, Any]:
    """Log fields that place an exception without quoting it."""
    if isinstance(error, VaultError):
        return {"error": error.message}
    frames = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "frames": [f"{f.filename}:{f.lineno} {f.name}" for f in frames]}


def _render(_: object, level: str, fields: EventDict) -> bytes:
    return msgspec.json.encode({"time": round(time.time(), 3), "level": level, **fields})


class _StandardError:
    """Drops what cannot be written, as on a full disk: losing a line is better than failing a call."""

    def __init__(self) -> None:
        self._is_mid_line = False
        self._waiting = b""

    def info(self, line: bytes) -> None:
        """The lines of one turn of the event loop share a write."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return self.write(line)
        if len(self._waiting) + len(line) >= select.PIPE_BUF:
            self._flush()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting += line + b"\n"
        return None

    def write(self, line: bytes) -> None:
        self._flush()
        self._send(line + b"\n")

    debug = warning = error = critical = write

    def _flush(self) -> None:
        lines, self._waiting = self._waiting, b""
        if lines:
            self._send(lines)

    def _send(self, lines: bytes) -> None:
        data = b"\n" + lines if self._is_mid_line else lines
        # One unbuffered write of at most PIPE_BUF, so that the lines of several workers do not mix.
        with suppress(OSError):
            self._is_mid_line = os.write(2, data) < len(data)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # ASGI has no other way to break an answer off, as the proxy does when its upstream does.
        if record.msg == "ASGI callable returned without completing response.":
            return
        error = record.exc_info and record.exc_info[1]
        # The template alone: its arguments, and asyncio's further lines, hold whatever was at hand.
        template = str(record.msg).partition("\n")[0]
        level = min(record.levelno, logging.ERROR)
        get_log().log(level, template, library=record.name, **(describe(error) if error else {}))


def configure_logging(*, quiet: bool = False) -> None:
    """`quiet` is for commands, which print their own results."""
    output = _StandardError()
    structlog.configure(
        processors=[_render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING if quiet else logging.INFO),
        logger_factory=lambda *_: output,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
