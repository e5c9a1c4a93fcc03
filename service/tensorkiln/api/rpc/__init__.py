"""The Open Inference Protocol over gRPC, on `--grpc-port`.

It runs on the API's own event loop, over a small HTTP/2 server. grpcio's server costs more for
an empty call than this does for a small inference, cannot accept from the supervisor's socket,
and hides the `:authority` that a server without keys must check.
"""
