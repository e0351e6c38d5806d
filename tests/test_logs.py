"""Lines that share a write are all written, whole and in order."""

import asyncio
import json
import os
import select

import pytest

from vault.logs import _StandardError


@pytest.mark.parametrize("count", [1, 3, 500])
def test_lines_of_one_turn_are_written_in_pieces_that_a_pipe_keeps_whole(count, monkeypatch):
    writes, output = [], _StandardError()

    async def log():
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda _, data: writes.append(data) or len(data))
            for number in range(count):
                output.info(json.dumps({"number": number, "padding": "x" * 100}).encode())
            await asyncio.sleep(0)

    asyncio.run(log())

    assert all(len(data) <= select.PIPE_BUF and data.endswith(b"}\n") for data in writes)
    assert [json.loads(line)["number"] for line in b"".join(writes).splitlines()] == list(range(count))
    assert len(writes) <= 1 + count // 20


def test_an_error_does_not_overtake_the_lines_before_it(capfd):
    async def log(output):
        output.info(b"first")
        output.error(b"second")

    asyncio.run(log(_StandardError()))

    assert capfd.readouterr().err == "first\nsecond\n"
