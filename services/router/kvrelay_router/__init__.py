"""The router: it serves HTTP and gRPC, tokenizes, and runs each request on the workers."""
