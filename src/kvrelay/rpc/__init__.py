"""gRPC between the services: servers, channels, TLS, and conversion to and from messages."""
