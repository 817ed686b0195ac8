"""How a request reaches the daemon: routes, credentials, encoding and retries."""
