"""The background loops that watch workspaces, and park, stop or delete them."""
