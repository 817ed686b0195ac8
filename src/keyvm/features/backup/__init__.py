"""Taking workspaces out of a home and into one: exports, imports and backups."""
