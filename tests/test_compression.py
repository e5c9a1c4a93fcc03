"""Compressed bodies are expanded in blocks, however they are made up."""

import asyncio
import gzip
import random

import pytest

from tensorkiln.api.compression import expanded

MIB = 1 << 20


def blocks_of(data, chunk_size):
    async def chunks():
        for start in range(0, len(data), chunk_size):
            yield data[start : start + chunk_size]

    async def collect():
        return [block async for block in expanded(chunks(), "gzip")]

    return asyncio.run(collect())


def test_tiny_members_share_a_block():
    data = gzip.compress(b"a") * 20_000
    assert blocks_of(data, len(data)) == [b"a" * 20_000]


@pytest.mark.parametrize("chunk_size", [999, MIB])
def test_no_block_is_over_a_mebibyte_and_none_is_lost(chunk_size):
    members = [bytes(MIB), b"", random.Random(0).randbytes(50_000), bytes(3 * MIB + 1), b"z"]
    blocks = blocks_of(b"".join(map(gzip.compress, members)), chunk_size)
    assert b"".join(blocks) == b"".join(members)
    assert max(map(len, blocks)) <= MIB
