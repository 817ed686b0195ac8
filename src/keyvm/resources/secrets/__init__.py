"""Secrets: kept encrypted, and given to commands and to the egress proxy alone."""
