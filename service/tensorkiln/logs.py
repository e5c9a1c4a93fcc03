"""One line for each event, as JSON or as text, and never with a secret in it."""

import json
import logging
import re
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

from tensorkiln.settings import Settings, WorkerSettings
from tensorkiln.terminal import printable

request_fields: ContextVar[dict[str, object] | None] = ContextVar("request", default=None)
"""Added to every line that is logged on behalf of a request.

The field `inference` is not shown: it marks a request whose tensors an error might quote.
"""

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
        has_tensors = fields.pop("inference", False)
        message, cause = without_secrets(record.getMessage()), ""
        if record.exc_info and (error := record.exc_info[1]):
            cause = without_secrets(_stack_of(error) if has_tensors else _traceback_of(error))
        if self._as_json:
            about = {"level": record.levelname.lower(), "logger": record.name}
            line = {"time": time, **about, "pid": record.process, **fields, "message": message}
            return json.dumps(line | ({"exception": cause} if cause else {}))
        words = [time, record.levelname, message, *(f"{n}={v}" for n, v in fields.items())]
        return "\n    ".join(map(printable, [" ".join(words), *cause.splitlines()]))


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _stack_of(error: BaseException) -> str:
    """The traceback without the error's own words."""
    frames = traceback.format_tb(error.__traceback__)
    return "".join(["Traceback (most recent call last):\n", *frames, type(error).__qualname__])
