"""The Open Inference Protocol over gRPC, on `--grpc-port`.

It runs on the API's own event loop, over a small HTTP/2 server. grpcio's server costs twice as
much for an empty call as this does for a whole inference, cannot accept from the supervisor's
socket, and hides the `:authority` that a server without keys must check.
"""
