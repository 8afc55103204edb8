"""Everything that knows HTTP: the server, the routes, request bodies and the web page."""
