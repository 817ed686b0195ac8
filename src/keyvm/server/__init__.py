"""The daemon: its API, its console, its hosted MCP server, and what makes it a node of a cluster."""
