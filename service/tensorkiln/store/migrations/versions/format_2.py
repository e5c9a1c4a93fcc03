"""Format version 2: aliases, further signatures, model folders, and who needs each blob."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("models", sa.Column("owner", sa.String))
    op.add_column(
        "models", sa.Column("unloaded", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("models", sa.Column("notes", sa.JSON))
    op.add_column("versions", sa.Column("stamp", sa.String))
    op.add_column("versions", sa.Column("facade", sa.JSON))
    op.add_column("jobs", sa.Column("signature", sa.String))
    op.add_column(
        "jobs", sa.Column("thorough", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("postponed", sa.Integer, nullable=False, server_default="0"))
    op.create_index("ix_jobs_version", "jobs", ["name", "number"])
    op.create_table(
        "signatures",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("signature", sa.String, primary_key=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("recipe", sa.String, nullable=False, index=True),
        sa.Column("error", sa.JSON),
        _of_version(ondelete="CASCADE"),
    )
    op.create_table(
        "aliases",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("alias", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("weight", sa.Double, nullable=False),
        _of_version(ondelete=None),
    )
    retired = op.create_table(
        "retired",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("content", sa.String),
    )
    uses = op.create_table(
        "uses",
        sa.Column("recipe", sa.String, primary_key=True),
        sa.Column("blob", sa.String, primary_key=True, index=True),
    )
    op.create_table(
        "objects",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("sha256", sa.String, nullable=False, index=True),
        sa.Column("kept", sa.Boolean, nullable=False),
        sa.Column("expires", sa.Double),
    )
    op.create_table(
        "gpu_workers",
        sa.Column("target", sa.String, primary_key=True),
        sa.Column("seen", sa.Double, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Names sort by their bytes, as they do in SQLite.
        for table in ("models", "versions", "jobs", "signatures", "aliases", "retired"):
            op.alter_column(table, "name", type_=sa.String(collation="C"))
    op.bulk_insert(retired, _deleted_numbers())
    op.bulk_insert(uses, [{"recipe": recipe, "blob": blob} for recipe, blob in _blobs_in_use()])


def _of_version(ondelete: str | None) -> sa.ForeignKeyConstraint:
    columns = ["versions.name", "versions.number"]
    return sa.ForeignKeyConstraint(["name", "number"], columns, ondelete=ondelete)


def _deleted_numbers() -> list[dict[str, Any]]:
    """Format 1 counted from 1 without gaps, so each number that is absent was deleted."""
    present = set(_rows("versions", name=sa.String, number=sa.BigInteger))
    return [
        {"name": name, "number": number, "content": None}
        for name, last in _rows("models", name=sa.String, last_number=sa.BigInteger)
        for number in range(1, last + 1)
        if (name, number) not in present
    ]


def _blobs_in_use() -> set[tuple[str, str]]:
    found: set[tuple[str, str]] = set()
    uploads = _rows("versions", recipe=sa.String, parts=sa.JSON, artefacts=sa.JSON)
    for recipe, parts, artefacts in uploads:
        found.update((recipe, part["sha256"]) for part in parts)
        found.update((recipe, blob) for blob in (artefacts or {}).values())
    for table in ("portables", "builds"):
        for recipe, document in _rows(table, recipe=sa.String, document=sa.JSON):
            for key in ("files", "artefacts"):
                found.update((recipe, blob) for blob in document.get(key, {}).values())
    return found


def _rows(table: str, **columns: Any) -> list[tuple[Any, ...]]:
    source = sa.table(table, *(sa.column(name, kind) for name, kind in columns.items()))
    return [tuple(row) for row in op.get_bind().execute(source.select())]
