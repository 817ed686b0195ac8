"""Which node owns a workspace, and how a workspace passes from one node to another."""
