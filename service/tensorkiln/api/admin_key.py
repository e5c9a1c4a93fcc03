"""Makes an admin key for a server that needs one and was given none."""

import secrets
from pathlib import Path

from tensorkiln.api.access import is_loopback
from tensorkiln.errors import KilnError
from tensorkiln.settings import Settings


def with_admin_key(settings: Settings, address: str) -> Settings:
    """Settings under which a server that is bound to `address` is not open to anyone."""
    if settings.admin_key or (is_loopback(address) and not settings.api_key):
        return settings
    if settings.database_url:
        raise KilnError("replicas must share one admin key: set --admin-key to the same on each")
    return settings.model_copy(update={"admin_key": _stored_key(settings.data_dir / "admin.key")})


def _stored_key(path: Path) -> str:
    if path.exists() and (key := path.read_text().strip()):
        print(f"The admin key is in {path}", flush=True)
        return key
    key = secrets.token_urlsafe(32)
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    path.write_text(key + "\n")
    print(f"Admin key, shown this once and kept in {path}: {key}", flush=True)
    return key
