"""KServe v2 with Triton's extensions, over REST and gRPC."""
