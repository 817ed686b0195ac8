"""Sandboxes: workspaces that were made through E2B's API, and that end or pause at a deadline."""
