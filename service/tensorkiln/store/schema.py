"""The tables. Any change here needs a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Integer,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

# One row. Every write begins by raising it, which also puts the writers in a queue.
clock = Table("clock", metadata, Column("revision", BigInteger, nullable=False))

# A row outlives its versions, so that their numbers are never used again.
models = Table(
    "models",
    metadata,
    Column("name", String, primary_key=True),
    Column("last_number", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
)

versions = Table(
    "versions",
    metadata,
    Column("name", String, ForeignKey("models.name"), primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("state", String, nullable=False),
    Column("created_at", String, nullable=False),
    Column("options", JSON, nullable=False),
    Column("parts", JSON, nullable=False),
    Column("recipe", String, nullable=False, index=True),
    Column("format", String),
    Column("cached", Boolean, nullable=False),
    Column("stage", String),
    # These three are for a version that failed. A ready one has its portable and its build.
    Column("error", JSON(none_as_null=True)),
    Column("report", JSON(none_as_null=True)),
    Column("artefacts", JSON(none_as_null=True)),
)

portables = Table(
    "portables",
    metadata,
    Column("recipe", String, primary_key=True),
    Column("document", JSON, nullable=False),
)

# The engine cache. Recipe and target together are the engine's key.
builds = Table(
    "builds",
    metadata,
    Column("recipe", String, primary_key=True),
    Column("target", String, primary_key=True),
    Column("document", JSON, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String, nullable=False),
    Column("number", BigInteger, nullable=False),
    # Null for a version's first compile, which any worker may take.
    Column("target", String),
    Column("lease", String),
    Column("lease_ends", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    ForeignKeyConstraint(
        ["name", "number"], ["versions.name", "versions.number"], ondelete="CASCADE"
    ),
)
