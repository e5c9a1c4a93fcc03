"""What a protocol brings to the one request path: a way into arrays, and a way back."""

from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec

from tensorkiln.protocols.pieces import Content
from tensorkiln.tensors import Signature, Tensors

Body: TypeAlias = tuple[bytes, int | None]
"""An HTTP body, and the length of its JSON if binary data follows that."""
ReplyBody: TypeAlias = tuple[Content, int | None]

JSON_DEPTH = 64
_MOST_MICROSECONDS = 30_000

Message_contra = TypeVar("Message_contra", contravariant=True)
Answer_co = TypeVar("Answer_co", covariant=True)


class Laborious(Exception):
    """The message would hold up the event loop, so another process is to convert it."""


class Contract(msgspec.Struct, frozen=True):
    """All that a codec knows of the version that it speaks for."""

    name: str
    version: str
    signature: Signature
    signature_name: str
    runtime: str
    batching: bool
    max_elements: int
    max_json_depth: int = JSON_DEPTH
    hurried: bool = False
    """The codec shares its process with the event loop."""

    def check_effort(self, microseconds: float) -> None:
        """To be called, with a rough estimate, before work on Python objects one by one."""
        if self.hurried and microseconds > _MOST_MICROSECONDS:
            raise Laborious


class OtherSignature(Exception):
    """The request is for another signature of the model, which another endpoint serves."""


class Decoded(msgspec.Struct, gc=False):
    inputs: Tensors
    """Checked against the signature, and without the inputs that are unused."""
    form: Any = None
    """Whatever `encode` needs to know of the request."""
    timeout: float | None = None
    """Seconds. It can only shorten the server's deadline."""
    priority: int = 0
    """As in Triton: 1 is the highest, and 0 is the default."""
    binary: bool = False
    """The answer will hold no numbers as text, so it costs little more than a copy."""


class Codec(Protocol[Message_contra, Answer_co]):
    """Made once for each endpoint. It may be called on any thread, and raises `KilnError`s."""

    def __init__(self, contract: Contract) -> None: ...

    def text_size(self, message: Message_contra, /) -> int:
        """The bytes that `decode` has to parse. The rest it takes as they lie."""

    def decode(self, message: Message_contra, /) -> Decoded: ...

    def encode(self, outputs: Tensors, form: Any, /) -> Answer_co: ...


HttpCodec: TypeAlias = Codec[Body, ReplyBody]
