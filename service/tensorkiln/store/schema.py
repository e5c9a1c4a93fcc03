"""The tables. Any change here needs a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    false,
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
    # "api" or "folder". Null with no versions, and for a name from format 1 until one claims it.
    Column("owner", String),
    Column("unloaded", Boolean, nullable=False, server_default=false()),
    # What in the model's folder is not served as written, and why.
    Column("notes", JSON(none_as_null=True)),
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
    # While `--models` holds the version: a digest of its files' sizes and times.
    Column("stamp", String),
    # The names, shapes and labels that a config.pbtxt gives its tensors.
    Column("facade", JSON(none_as_null=True)),
)


def _of_version(ondelete: str | None) -> ForeignKeyConstraint:
    columns = ["versions.name", "versions.number"]
    return ForeignKeyConstraint(["name", "number"], columns, ondelete=ondelete)


# The further signatures of a SavedModel. Each is compiled on its own, under its own recipe.
signatures = Table(
    "signatures",
    metadata,
    Column("name", String, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("signature", String, primary_key=True),
    Column("state", String, nullable=False),
    Column("recipe", String, nullable=False, index=True),
    Column("error", JSON(none_as_null=True)),
    _of_version(ondelete="CASCADE"),
)

# One row for each version that an alias targets.
aliases = Table(
    "aliases",
    metadata,
    Column("name", String, primary_key=True),
    Column("alias", String, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("weight", Double, nullable=False),
    _of_version(ondelete=None),
)

# Deleted versions that were ready. One may come back from a folder, but only with the same bytes.
retired = Table(
    "retired",
    metadata,
    Column("name", String, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    # Null where format 1 did not keep it.
    Column("content", String),
)

# The blobs that each recipe needs, so that a delete looks at its own and no others.
uses = Table(
    "uses",
    metadata,
    Column("recipe", String, primary_key=True),
    Column("blob", String, primary_key=True, index=True),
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
    # Null for the signature that the version serves by default.
    Column("signature", String),
    # A rebuild in the background, which gives way to all other jobs.
    Column("thorough", Boolean, nullable=False, server_default=false()),
    Column("postponed", Integer, nullable=False, server_default="0"),
    _of_version(ondelete="CASCADE"),
    Index("ix_jobs_version", "name", "number"),
)

# What the bucket holds.
objects = Table(
    "objects",
    metadata,
    Column("key", String, primary_key=True),
    Column("sha256", String, nullable=False, index=True),
    Column("kept", Boolean, nullable=False),
    Column("expires", Double),
)

# When a worker with a GPU was last alive.
gpu_workers = Table(
    "gpu_workers",
    metadata,
    Column("target", String, primary_key=True),
    Column("seen", Double, nullable=False),
)
