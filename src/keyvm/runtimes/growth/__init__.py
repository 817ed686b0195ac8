"""Stopping a machine that takes more of the host's memory than it is counted with."""
