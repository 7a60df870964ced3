"""The router: HTTP and gRPC fronts, the fleet, placement and stream recovery."""
