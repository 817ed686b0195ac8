"""Carrying requests to the node that owns their workspace."""
