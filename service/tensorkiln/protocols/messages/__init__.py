"""The protobuf messages of the `.proto` files here. `make messages` compiles those.

They live in a pool of their own. In the default one they would clash with the messages of
tritonclient, KServe and TensorFlow, which have the same names.
"""

from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tensorkiln.errors import InvalidRequest

POOL = DescriptorPool()
for _file in FileDescriptorSet.FromString((files(__name__) / "all.binpb").read_bytes()).file:
    POOL.Add(_file)


def message(full_name: str) -> Any:
    return GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(kind: Any, data: bytes | memoryview) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a {kind.DESCRIPTOR.name}") from None
