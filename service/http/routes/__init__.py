"""The routes. Each module has a `router(service)`, whose routes read, call and render."""
