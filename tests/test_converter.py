"""Which messages are converted on the event loop."""

import asyncio
from types import SimpleNamespace

from tensorkiln.protocols.codec import Laborious
from tensorkiln.serving import converter


def test_text_that_is_long_or_laborious_goes_to_a_helper():
    def laborious():
        raise Laborious

    most = converter.ON_LOOP_BYTES
    cases = [(lambda: "loop", most), (lambda: "loop", most + 1), (laborious, 1)]

    async def convert_all():
        helpers = SimpleNamespace(most=2, call=lambda _: asyncio.sleep(0, "helper"))
        convert = converter.Converter(helpers, asyncio.Lock()).convert
        return await asyncio.gather(*(convert(work, size, size) for work, size in cases))

    assert asyncio.run(convert_all()) == ["loop", "helper", "helper"]
