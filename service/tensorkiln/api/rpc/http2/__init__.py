"""As much of an HTTP/2 server (RFC 9113) as gRPC needs."""
