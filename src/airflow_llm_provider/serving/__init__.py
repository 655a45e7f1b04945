"""A pool of replicas: their devices, ports, start, readiness and end."""
