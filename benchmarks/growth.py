"""What has to stay cheap: more credentials, idle streams, big results and rotation."""

import json
import random
import resource
import socket
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from benchmarks.ours import SERVERS, fill, new_vault, oauth, run_ours
from benchmarks.rig import Request, Workload, compare, on_server_core, print_heading, print_row, resident_mib
from benchmarks.upstream import run_upstream
from tests.harness.calls import build_request, http_client
from tests.harness.postgres import run_cluster

VAULTS = 10_000
MANY_VAULTS = 200_000
STREAMS = 5000
RESULT_MEGABYTES = 100
DUE_CREDENTIALS, PROVIDERS = 10_000, 50


def run(folder, upstream, seconds):
    print_heading("Growth", "Work", "Against", "Result")

    def report(name, against, base, grown, *, connections=32):
        before, after = compare(folder, [base, grown], connections=connections, seconds=seconds)
        print_row(name, against, _change(before, after))

    with run_ours(folder, "base", upstream, vaults=VAULTS) as base:
        with run_ours(folder, "large", upstream, vaults=MANY_VAULTS) as large:
            against = f"{MANY_VAULTS * len(SERVERS):,} credentials against {VAULTS * len(SERVERS):,}"
            report("Resolve", against, base.resolves(), large.resolves())
            report("Proxied tool call", against, base.tool_calls(), large.tool_calls(), connections=8)
            report("A deep page", against, _deep_page(base), _deep_page(large), connections=8)
        _big_result(base)
        _idle_streams(folder, base, seconds)
    _rotation(folder, "SQLite")
    with run_cluster() as cluster:
        _rotation(folder, "PostgreSQL", cluster.create_database())


def _change(before, after):
    return f"{after.cpu_us / before.cpu_us:.2f}x ({after.cpu_us:,.0f} µs against {before.cpu_us:,.0f})"


def _deep_page(ours):
    """Nine tenths of the way down `GET /v1/credentials`."""
    cursor = None
    for _ in range(len(ours.credential_ids) * len(SERVERS) * 9 // 1000):
        cursor = ours.vault.get("/v1/credentials", limit=100, page=cursor or "")["next_page"]
    request = Request("GET", f"/v1/credentials?page={cursor}", dict(ours.vault.api.headers))
    return Workload(ours.vault.pid, ours.vault.url, [request], "vcrd_")


def _big_result(ours):
    entry = ours.start_session(next(iter(ours.credential_ids)))["mcp_servers"]["github"]
    call = build_request(entry, "tools/call", name="echo", arguments={"megabytes": RESULT_MEGABYTES})
    before = peak = resident_mib(ours.vault.pid)
    size, started = 0, time.perf_counter()
    with http_client() as client, client.stream("POST", **call) as response:
        for chunk in response.iter_raw():
            size, peak = size + len(chunk), max(peak, resident_mib(ours.vault.pid))
    assert size > RESULT_MEGABYTES * 1_000_000
    took = time.perf_counter() - started
    print_row(
        f"A {RESULT_MEGABYTES} MB result", "Memory before it", f"{peak - before:+.1f} MiB, in {took:.1f} s"
    )


def _idle_streams(folder, ours, seconds):
    calls = ours.tool_calls()
    [quiet] = compare(folder, [calls], connections=8, seconds=seconds)
    before = resident_mib(ours.vault.pid)
    with _open_streams(ours, calls.requests):
        [crowded] = compare(folder, [calls], connections=8, seconds=seconds)
        each = (resident_mib(ours.vault.pid) - before) * 1024 / STREAMS
    print_row(
        f"{STREAMS:,} idle streams", "None", f"{each:.0f} KiB each; a tool call {_change(quiet, crowded)}"
    )


@contextmanager
def _open_streams(ours, requests):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as streams:
        for request in random.Random(1).choices(requests, k=STREAMS):
            stream = streams.enter_context(socket.create_connection(("127.0.0.1", ours.vault.port)))
            head = f"GET {request.path} HTTP/1.1\r\nHost: {urlsplit(ours.vault.url).netloc}\r\n"
            stream.sendall(f"{head}Authorization: {request.headers['Authorization']}\r\n\r\n".encode())
            assert stream.recv(4096).startswith(b"HTTP/1.1 200")
        yield


def _rotation(folder, engine, database_url=None):
    soon = (datetime.now(UTC) + timedelta(minutes=10)).isoformat()
    with run_upstream(folder, ports=PROVIDERS) as providers, new_vault(folder, engine, database_url) as vault:

        def make_auths(number):
            provider = providers[number % PROVIDERS]
            return [oauth(f"{provider}/mcp", f"{provider}/token", expires_at=soon)]

        fill(vault, DUE_CREDENTIALS, make_auths)
        started = time.perf_counter()
        with on_server_core():
            counts = json.loads(vault.run("rotate", "--json", timeout=600).stdout)
        took = time.perf_counter() - started
        assert counts["refreshed"] == DUE_CREDENTIALS, counts
        with http_client() as client:
            most = client.get(f"{providers[0]}/most-at-once").json()
    against = f"{PROVIDERS} providers that answer in 100 ms, on {engine}"
    print_row(
        f"`rotate`, {DUE_CREDENTIALS:,} due", against, f"{took:.1f} s, at most {most} calls at once to each"
    )
