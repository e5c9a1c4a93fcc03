"""Every failure that a client can see, each with its code and HTTP status."""

from collections.abc import Iterable


class KilnError(Exception):
    """The message says what is wrong, where, and what to do."""

    status, code = 500, "internal"
    # The client fills these in from a reply.
    request_id: str | None = None
    version: str | None = None
    """The version whose compile failed."""

    def document(self) -> dict[str, str]:
        return {"error": str(self), "code": self.code}


class InvalidRequest(KilnError):
    status, code = 400, "invalid_request"


class InvalidTensor(KilnError):
    status, code = 400, "invalid_tensor"


class InferenceFailed(KilnError):
    status, code = 400, "inference_failed"


class Unauthenticated(KilnError):
    status, code = 401, "unauthenticated"


class Forbidden(KilnError):
    status, code = 403, "forbidden"


class NotFound(KilnError):
    status, code = 404, "not_found"


class ClientStalled(KilnError):
    status, code = 408, "client_stalled"


class Conflict(KilnError):
    status, code = 409, "conflict"


class TooLarge(KilnError):
    status, code = 413, "too_large"


class NotReady(KilnError):
    status, code = 503, "not_ready"


class Overloaded(KilnError):
    status, code = 503, "overloaded"


class DeadlineExceeded(KilnError):
    status, code = 504, "deadline_exceeded"


class DeviceLost(NotReady):
    """CUDA has failed in a way that only a new process recovers from."""


class Unavailable(KilnError):
    """The database or the blob store cannot be reached."""

    status, code = 503, "not_ready"


class StorageFull(KilnError):
    status, code = 507, "storage_full"


class CompileError(KilnError):
    """A reason why an upload cannot be served."""

    status = 422

    def __init__(self, message: str, culprits: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.culprits = list(culprits)
        """The names of the nodes at fault."""


class UnknownFormat(CompileError):
    code = "unknown_format"


class InvalidModel(CompileError):
    code = "invalid_model"


class GraphCycle(CompileError):
    code = "graph_cycle"


class MissingInput(CompileError):
    code = "missing_input"


class UnsupportedOp(CompileError):
    code = "unsupported_op"


class UnsafeModel(CompileError):
    code = "unsafe_model"


class StatefulModel(CompileError):
    code = "stateful_model"


class InputsNeeded(CompileError):
    code = "inputs_needed"


class FormatNotInstalled(CompileError):
    code = "format_not_installed"


class VerificationFailed(CompileError):
    code = "verification_failed"


class DeviceUnavailable(CompileError):
    code = "device_unavailable"


class CompileLimit(CompileError):
    code = "compile_limit"


def listing(names: Iterable[str], most: int = 12) -> str:
    """Quote names for a message, without letting a huge model make a huge message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "none"
