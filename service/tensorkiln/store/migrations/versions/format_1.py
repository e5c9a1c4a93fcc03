"""Format version 1."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    clock = op.create_table("clock", sa.Column("revision", sa.BigInteger, nullable=False))
    op.bulk_insert(clock, [{"revision": 0}])
    op.create_table(
        "models",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("last_number", sa.BigInteger, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "versions",
        sa.Column("name", sa.String, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("created_at", sa.String, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("parts", sa.JSON, nullable=False),
        sa.Column("recipe", sa.String, nullable=False, index=True),
        sa.Column("format", sa.String),
        sa.Column("cached", sa.Boolean, nullable=False),
        sa.Column("stage", sa.String),
        sa.Column("error", sa.JSON),
        sa.Column("report", sa.JSON),
        sa.Column("artefacts", sa.JSON),
    )
    op.create_table(
        "portables",
        sa.Column("recipe", sa.String, primary_key=True),
        sa.Column("document", sa.JSON, nullable=False),
    )
    op.create_table(
        "builds",
        sa.Column("recipe", sa.String, primary_key=True),
        sa.Column("target", sa.String, primary_key=True),
        sa.Column("document", sa.JSON, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("target", sa.String),
        sa.Column("lease", sa.String),
        sa.Column("lease_ends", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.ForeignKeyConstraint(
            ["name", "number"], ["versions.name", "versions.number"], ondelete="CASCADE"
        ),
    )
