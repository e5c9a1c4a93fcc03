"""Which messages are converted on the event loop, and the helpers that convert the rest."""

import asyncio
import gc
import io
import os
import pickle
import pickletools
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln.protocols.codec import Laborious
from tensorkiln.serving import converter, helpers


def test_text_that_is_long_or_laborious_goes_to_a_helper():
    def laborious():
        raise Laborious

    most = converter.ON_LOOP_BYTES
    cases = [(lambda: "loop", most), (lambda: "loop", most + 1), (laborious, 1)]

    async def convert_all():
        stand_in = SimpleNamespace(most=2, call=lambda _: asyncio.sleep(0, "helper"))
        convert = converter.Converter(stand_in, asyncio.Lock()).convert
        return await asyncio.gather(*(convert(work, size, size) for work, size in cases))

    assert asyncio.run(convert_all()) == ["loop", "helper", "helper"]


def test_a_helper_that_died_while_idle_is_replaced():
    async def call_around_a_kill():
        pool = helpers.Helpers(1)
        first = await pool.call(os.getpid)
        assert await pool.call(os.getpid) == first
        os.kill(first, signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert await pool.call(os.getpid) != first
        pool._take().close()

    asyncio.run(call_around_a_kill())


def test_strings_go_to_a_helper_without_a_note_of_each():
    strings, pipe = np.array([f"word {index}" for index in range(100)], object), io.BytesIO()
    helpers._send(strings, pipe)
    assert pickle.loads(pipe.getvalue()).tolist() == strings.tolist()
    assert "MEMOIZE" not in {code.name for code, _, _ in pickletools.genops(pipe.getvalue())}


def test_giving_up_on_a_helper_logs_no_error(caplog):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(helpers.Helpers(1).call(signal.pause), 0.01)
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0)

    asyncio.run(give_up())
    gc.collect()
    assert not caplog.records
