"""Both clients behind blocking calls, so that one test serves for each."""

import asyncio

from tensorkiln.client import AsyncClient, Client


class Awaiting:
    def __init__(self, *arguments, **options):
        self._runner, self._client = asyncio.Runner(), AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


CLIENTS = [Client, Awaiting]
