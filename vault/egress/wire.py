"""One request and its answer, on a pooled connection.

aiohttp dials, encrypts, writes and parses. Its `ClientSession` is left out: that adds cookies, redirects
and proxy variables, none of which may apply here, and would be a fifth of a proxied call's cost.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from msgspec import Struct
from multidict import CIMultiDictProxy
from yarl import URL

from vault.urls import Url

CONNECT_SECONDS = 10
# Ends the dialling of a server that always speaks before it is asked.
MAX_CONNECTION_TRIES = 16
# A server may answer a larger body without reading it all, and the next request would wait behind the rest.
MAX_BODY_TO_REUSE = 64 * 1024

Headers = Mapping[str, str] | Sequence[tuple[str, str]]

_TIMEOUT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)


class Response(Struct):
    """Close it, whether or not its content was read."""

    status: int
    headers: CIMultiDictProxy[str]
    raw_headers: tuple[tuple[bytes, bytes], ...]
    content: aiohttp.StreamReader
    peer: tuple[str, int] | None
    connection: Connection

    def __repr__(self) -> str:
        return f"Response({self.status})"

    def close(self) -> None:
        if not self.content.is_eof():
            self.content.set_exception(aiohttp.ClientConnectionError())
            _hang_up(self.connection)


class Pool:
    def __init__(self, connector: aiohttp.TCPConnector, proxy: str | None) -> None:
        self._connector = connector
        self._proxy = URL(proxy) if proxy else None
        self._loop = asyncio.get_running_loop()
        self._get_target = lru_cache(maxsize=1024)(self._make_target)

    async def send(self, method: str, url: Url, headers: Headers, body: bytes | None) -> Response:
        """Returns when the answer's headers arrive. Raises aiohttp's errors, or `ValueError` for a header."""
        try:
            return await self._exchange(method, url, headers, body or b"")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise
        except aiohttp.ClientConnectionError:
            # The server may have been closing the connection as it left the pool.
            if method != "POST":
                with suppress(aiohttp.ClientError):
                    return await self._exchange(method, url, headers, body or b"")
            raise

    async def close(self) -> None:
        await self._connector.close()

    async def _exchange(self, method: str, url: Url, headers: Headers, body: bytes) -> Response:
        target = self._get_target(url.origin)
        connection, protocol = await self._connect(target)
        try:
            peer = protocol.transport.get_extra_info("peername") if protocol.transport else None
            # Only now, since connecting is what adds a plain proxy's Proxy-Authorization.
            fields = target.headers.copy()
            fields.update(headers)
            if method != "GET":
                fields["Content-Length"] = str(len(body))
            # A proxy sees the whole URL unless the request goes through a tunnel (RFC 9112, section 3.2.2).
            path = url.wire if self._proxy and url.scheme == "http" else url.wire.raw_path_qs
            protocol.set_response_params(read_until_eof=True, auto_decompress=False)
            writer = StreamWriter(protocol, self._loop)
            await writer.write_headers(f"{method} {path} HTTP/1.1", fields)
            await writer.write(body, drain=False)
            head, content = await protocol.read()
            while 100 <= head.code < 200 and head.code != 101:  # Interim answers, such as Early Hints.
                head, content = await protocol.read()
        except BaseException:
            _hang_up(connection)
            raise
        content.on_eof(
            connection.release if len(body) <= MAX_BODY_TO_REUSE else partial(_hang_up, connection)
        )
        return Response(head.code, head.headers, head.raw_headers, content, peer, connection)

    async def _connect(self, target: aiohttp.ClientRequest) -> tuple[Connection, ResponseHandler]:
        for _ in range(MAX_CONNECTION_TRIES):
            try:
                connection = await self._connector.connect(target, [], _TIMEOUT)
            except TimeoutError:
                raise aiohttp.ConnectionTimeoutError from None
            # What a server sent while the connection lay idle was meant for the caller before.
            if (protocol := connection.protocol) is not None and not protocol.should_close:
                return connection, protocol
            _hang_up(connection)
        raise aiohttp.ClientConnectionError

    def _make_target(self, origin: str) -> aiohttp.ClientRequest:
        """What the connector is asked for, with the headers that every request to `origin` starts from."""
        return aiohttp.ClientRequest(
            "GET",
            URL(origin, encoded=True),
            headers={"User-Agent": "mcp-vault", "Accept-Encoding": "identity"},
            proxy=self._proxy,
            loop=self._loop,
        )


def _hang_up(connection: Connection) -> None:
    """Closing alone would wait for the server to read what is still unsent."""
    if connection.transport:
        connection.transport.abort()
    connection.close()
