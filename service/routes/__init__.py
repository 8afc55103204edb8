"""Thin routes. Each module has a `router(service)`."""
