"""Reads and writes many messages at once, where they differ only in their numbers and their id.

A stencil is cut by probing a codec with numbers that can be found again, so it works for any HTTP
protocol. It never explains a fault: it gives up, and leaves the messages to the codec.
"""

from tensorkiln.protocols.stencils.probing import Misfit
from tensorkiln.protocols.stencils.replies import ReplyStencil
from tensorkiln.protocols.stencils.requests import BinaryStencil, JsonStencil

__all__ = ["BinaryStencil", "JsonStencil", "Misfit", "ReplyStencil"]
