"""The HTTP server, what every client API shares, the admin routes and the status page."""
