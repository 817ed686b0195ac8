"""File-first workspaces: a numbered tree in the blob store, and a fresh machine for each command."""
