"""The Open Inference Protocol v2 over HTTP and gRPC, with the extensions of Triton."""
