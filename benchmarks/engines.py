"""PostgreSQL against SQLite, and what the database server itself spends."""

from dataclasses import replace

from benchmarks.ours import run_ours
from benchmarks.rig import compare, print_heading, print_row
from tests.harness.postgres import run_cluster

VAULTS = 10_000
WORK = {
    "Resolve": ("resolves", 32),
    "Start a session": ("session_starts", 32),
    "Proxied tool call": ("tool_calls", 8),
    "Update a credential": ("updates", 32),
}


def run(folder, upstream, seconds):
    print_heading(
        "Engines", "Work", "Ours on SQLite, µs", "Ours on PostgreSQL, µs", "Ratio", "PostgreSQL's own, µs"
    )
    with (
        run_cluster() as cluster,
        run_ours(folder, "sqlite", upstream, vaults=VAULTS) as sqlite,
        run_ours(
            folder, "postgres", upstream, vaults=VAULTS, database_url=cluster.create_database()
        ) as postgres,
    ):
        postgres.vault.sql("VACUUM ANALYZE")
        for name, (kind, connections) in WORK.items():
            on_sqlite, on_postgres = getattr(sqlite, kind)(), getattr(postgres, kind)()
            workloads = [on_sqlite, on_postgres, replace(on_postgres, pid=cluster.pid)]
            costs = compare(folder, workloads, connections=connections, seconds=seconds)
            before, after, theirs = (cost.cpu_us for cost in costs)
            print_row(name, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}x", f"{theirs:.0f}")
