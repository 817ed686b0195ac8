"""A burst runs one command on a larger copy of a workspace, and applies the copy's changes."""
