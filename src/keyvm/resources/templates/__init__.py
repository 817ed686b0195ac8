"""Templates: their versions, their services, and booted snapshots of them that new workspaces restore."""
