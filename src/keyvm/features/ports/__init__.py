"""Serving workspaces' ports, each at a private origin of its own."""
