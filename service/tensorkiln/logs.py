"""One line for each event, as JSON or as text, and never with a secret in it."""

import json
import logging
import re
import sys
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime

from tensorkiln.settings import Settings, WorkerSettings
from tensorkiln.terminal import printable

request_fields: ContextVar[Mapping[str, object] | None] = ContextVar("request", default=None)
"""Added to every line that is logged on behalf of a request."""

_HIDDEN = "***"
_SECRETS = (
    # Up to the last @, because people leave that character unescaped in a password.
    re.compile(r"(://[^\s:/]*:)\S*(?=@)"),
    re.compile(r"((?:password|secret|token|-signature|credential|_key)=)[^\s&'\"]+", re.I),
    re.compile(r"(Bearer )[^\s'\"]+"),
)
_keys: list[str] = []


def configure(settings: WorkerSettings) -> None:
    keys = (settings.api_key, settings.admin_key) if isinstance(settings, Settings) else ()
    # The longer first, in case it holds the other.
    _keys[:] = sorted(filter(None, keys), key=len, reverse=True)
    style = settings.log_format or ("text" if sys.stderr.isatty() else "json")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tensorkiln").setLevel(settings.log_level.upper())


def without_secrets(text: str) -> str:
    for key in _keys:
        text = text.replace(key, _HIDDEN)
    for pattern in _SECRETS:
        text = pattern.sub(lambda found: found[1] + _HIDDEN, text)
    return text


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            name: without_secrets(value) if isinstance(value, str) else value
            for name, value in (request_fields.get() or {}).items()
        }
        message, cause = without_secrets(record.getMessage()), ""
        if record.exc_info and (error := record.exc_info[1]):
            cause = without_secrets(_describe(error, quoting=not fields.get("inference")))
        fields.pop("inference", None)
        if self._as_json:
            about = {"level": record.levelname.lower(), "logger": record.name}
            line = {"time": time, **about, "pid": record.process, **fields, "message": message}
            return json.dumps(line | ({"exception": cause} if cause else {}))
        words = [time, record.levelname, message, *(f"{n}={v}" for n, v in fields.items())]
        return "\n    ".join(map(printable, [" ".join(words), *cause.splitlines()]))


def _describe(error: BaseException, *, quoting: bool) -> str:
    """The traceback. An error's own words may quote the tensor that caused it."""
    if quoting:
        return "".join(traceback.format_exception(error))
    frames = traceback.format_tb(error.__traceback__)
    return "".join(["Traceback (most recent call last):\n", *frames, type(error).__qualname__])
