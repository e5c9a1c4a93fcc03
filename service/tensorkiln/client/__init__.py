"""The Python client. Its exceptions are those of `tensorkiln.errors`, and the two named here."""

from tensorkiln.client.clients import AsyncClient, Client
from tensorkiln.client.documents import Metadata, Model, Optimizer, Status, UploadOptions
from tensorkiln.client.failures import TimedOut, Unreachable
from tensorkiln.client.progress import Progress
from tensorkiln.client.tensors import Outputs
from tensorkiln.errors import KilnError

__all__ = [
    "AsyncClient",
    "Client",
    "KilnError",
    "Metadata",
    "Model",
    "Optimizer",
    "Outputs",
    "Progress",
    "Status",
    "TimedOut",
    "Unreachable",
    "UploadOptions",
]
