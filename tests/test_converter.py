"""Which messages are converted on the event loop."""

import asyncio
from types import SimpleNamespace

from tensorkiln.serving import converter


def test_after_one_slow_message_those_in_line_go_to_a_helper(monkeypatch):
    monkeypatch.setattr(converter, "_SLOW_SECONDS", -1)
    size = converter.ON_LOOP_BYTES

    async def convert_three():
        helpers = SimpleNamespace(most=2, call=lambda _: asyncio.sleep(0, "helper"))
        convert = converter.Converter(helpers, asyncio.Lock()).convert
        return await asyncio.gather(*(convert(lambda: "loop", size, size) for _ in range(3)))

    assert asyncio.run(convert_three()) == ["loop", "helper", "helper"]
