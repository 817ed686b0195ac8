"""A workspace's machine: its state, and starting, pausing, saving and sizing it."""
