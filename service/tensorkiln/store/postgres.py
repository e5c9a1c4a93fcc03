"""A catalog in PostgreSQL, which replicas on many machines share."""

import re
import select
import time
from collections.abc import Callable
from typing import Any, NoReturn

import orjson
import psycopg
import pydantic_core
import sqlalchemy as sa

_CHANNEL = "tensorkiln"
_ANSWER_SECONDS = 2
_LIBPQ_DEFAULTS = {
    "application_name": "tensorkiln",
    "connect_timeout": str(_ANSWER_SECONDS),
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "tcp_user_timeout": "10000",
}
# A replica that freezes in a write is cut off before the other writers give up on it.
_LIMITS = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s'"
# PostgreSQL's JSON cannot hold NUL, as a tensor's name may. A noncharacter stands in for it.
_NUL, _STAND_IN = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000"), "\ufdd0"


class Postgres:
    now: sa.ColumnElement[float] = sa.literal_column(
        "extract(epoch FROM clock_timestamp())::float8", sa.Double
    )

    def __init__(self, url: str) -> None:
        given = sa.make_url(url)
        self.engine = sa.create_engine(
            given.set(drivername="postgresql+psycopg", query=_LIBPQ_DEFAULTS | dict(given.query)),
            max_overflow=-1,
            hide_parameters=True,
            json_serializer=_write_json,
            json_deserializer=_read_json,
        )
        sa.event.listen(self.engine, "connect", _configure)
        sa.event.listen(self.engine, "checkout", _ping)

    def before_write(self) -> None:
        pass

    def begin_migration(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(_CHANNEL))))

    def announce(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"NOTIFY {_CHANNEL}")

    def relay(self, ring: Callable[[], None]) -> NoReturn:
        while True:
            try:
                self._listen(ring)
            except (sa.exc.SQLAlchemyError, psycopg.Error):
                time.sleep(1)

    def _listen(self, ring: Callable[[], None]) -> None:
        with self.engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            connection.exec_driver_sql(f"LISTEN {_CHANNEL}")
            connection.commit()
            try:
                # For whatever changed while nobody was listening.
                ring()
                for _ in driver.notifies():
                    ring()
            finally:
                connection.invalidate()


def _configure(connection: psycopg.Connection, _: object) -> None:
    connection.execute(_LIMITS)
    connection.commit()


def _ping(connection: psycopg.Connection, *_: object) -> None:
    """Like `pool_pre_ping`, but that would wait for ever on a server that has hung."""
    link = connection.pgconn
    try:
        link.send_query(b"")
        answer = select.poll()
        answer.register(link.socket, select.POLLIN)
        while link.is_busy():
            if not answer.poll(_ANSWER_SECONDS * 1000):
                raise psycopg.OperationalError("no answer")
            link.consume_input()
        while result := link.get_result():
            if result.status != psycopg.pq.ExecStatus.EMPTY_QUERY:
                raise psycopg.OperationalError(result.get_error_message())
    except psycopg.Error as error:
        raise sa.exc.InvalidatePoolError(str(error)) from None


def _write_json(value: object) -> str:
    text = pydantic_core.to_json(value, inf_nan_mode="strings").decode()
    return _NUL.sub(rf"\1{_STAND_IN}", text)


def _read_json(text: bytes) -> object:
    return orjson.loads(text.replace(_STAND_IN.encode(), rb"\u0000"))
