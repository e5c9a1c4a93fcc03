"""What an operator can set. Each field is a flag, and `TENSORKILN_<FIELD>` in the environment."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    ByteSize,
    DirectoryPath,
    Field,
    SecretStr,
    StringConstraints,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorkiln import machine

# Printable ASCII without spaces: anything else would not survive a trip in a header.
Key = Annotated[str, StringConstraints(pattern=r"^[!-~]+$")]


def _root_path(text: str) -> str:
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
        raise ValueError("must be a plain path such as /ml/models, with no scheme or host")
    # A proxy may or may not take the prefix off, so it must never look like one of our own paths.
    if re.match(r"/(v1|v2|console|docs|metrics|openapi\.json)(/|$)", path):
        raise ValueError("must not start as one of the server's own routes does")
    return path


RootPath = Annotated[str, AfterValidator(_root_path)]


class WorkerSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TENSORKILN_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    data_dir: Path = Field(Path(".tensorkiln"), description="where uploads and engines are kept")
    database_url: SecretStr | None = Field(
        None, description="postgresql://USER:PASSWORD@HOST/DATABASE (default: SQLite)"
    )
    blob_url: str | None = Field(
        None, description="s3://BUCKET/PREFIX, with the AWS_* variables (default: the data folder)"
    )
    cache_size: ByteSize = Field(
        ByteSize(10 << 30), description="most to keep of --blob-url's files"
    )
    max_upload: ByteSize = Field(ByteSize(8 << 30), description="largest upload")
    max_unpacked: ByteSize | None = Field(
        None, description="most that an archive may expand to (default: --max-upload)"
    )
    max_files: int = Field(100_000, ge=1, description="most entries in an archive")
    max_nodes: int = Field(500_000, ge=1, description="most nodes in a graph")
    max_nesting: int = Field(
        64, ge=0, le=200, description="deepest nesting of branches, loops and functions"
    )
    compile_timeout: float = Field(900, gt=0, description="seconds that one compile may take")
    compile_memory: ByteSize = Field(
        default_factory=lambda: ByteSize(machine.memory_bytes() * 3 // 4),
        description="memory that one compile may take (default: 3/4 of the machine's)",
    )
    compile_nice: int = Field(
        19, ge=0, le=19, description="how far compiling gives way to serving, from 0 to 19"
    )
    allow_unconfined: bool = Field(
        False, description="open TensorFlow and PyTorch uploads even where they cannot be confined"
    )
    log_format: Literal["json", "text"] | None = Field(
        None, description="the form of a line (default: text on a terminal, else json)"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="the least that is logged"
    )

    # These two quote nothing of a URL, since it may hold a password.

    @field_validator("database_url")
    @classmethod
    def _postgres_url(cls, url: SecretStr | None) -> SecretStr | None:
        login, host = r"[^:/@]*(:[^@]*)?@", r"(\[[0-9a-f:]+\]|[^:/@]*)(:[0-9]{1,5})?"
        form = rf"postgres(ql)?(\+psycopg)?://({login})?{host}/[^/@?]+(\?[^@]*)?"
        if url is not None and not re.fullmatch(form, url.get_secret_value()):
            raise ValueError(
                "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with %40 for @ in a password"
            )
        return url

    @field_validator("blob_url")
    @classmethod
    def _s3_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"s3://[\w.-]+(/[\w.=-]+)*/?", url):
            raise ValueError(
                "write s3://BUCKET or s3://BUCKET/PREFIX, and give the rest as AWS_ENDPOINT_URL, "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        return url


class Settings(WorkerSettings):
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on; 0 picks a free one")
    grpc_port: int | None = Field(
        None, ge=0, le=65535, description="port for gRPC, which is off without one; 0 picks one"
    )
    root_path: RootPath = Field("", description="the path under which a proxy shows this server")
    models: DirectoryPath | None = Field(None, description="a folder of models to load at start")
    workers: int = Field(1, ge=1, description="number of API processes")
    no_compile: bool = Field(False, description="leave compiling to `tensorkiln worker`")
    api_key: Key | None = Field(None, repr=False, description="allows inference and metadata")
    admin_key: Key | None = Field(None, repr=False, description="allows everything")
    access_log: bool = Field(False, description="log a line for every request")
    max_request: ByteSize = Field(ByteSize(256 << 20), description="largest inference request")
    max_elements: int = Field(
        1 << 25, ge=1, description="most values in a request, besides binary numbers"
    )
    max_json_depth: int = Field(64, ge=40, le=500, description="most levels of a request's JSON")
    max_response: ByteSize = Field(ByteSize(1 << 30), description="largest outputs of a request")
    max_queue: int = Field(4096, ge=1, description="most requests in a version's queue")
    max_wait: float = Field(10, gt=0, description="most seconds of work in a version's queue")
    max_queue_bytes: ByteSize = Field(
        default_factory=lambda: ByteSize(machine.memory_bytes() // 8),
        description="most bytes of requests that a process holds (default: 1/8 of the memory)",
    )
    memory_budget: ByteSize = Field(
        default_factory=lambda: ByteSize(machine.memory_bytes() // 2),
        description="memory for loaded engines, over all workers (default: 1/2 of the memory)",
    )
    run_memory: ByteSize = Field(
        default_factory=lambda: ByteSize(machine.memory_bytes() // 4),
        description="memory that a run may take beside its weights (default: 1/4 of the memory)",
    )
    grace: float = Field(10, gt=0, description="seconds that a cancelled run may take to stop")
    probation: float = Field(600, gt=0, description="seconds that a crash's suspect is confined")
    request_timeout: float = Field(60, gt=0, description="seconds that an inference may take")
    client_timeout: float = Field(30, gt=0, description="seconds that a client may stall")
