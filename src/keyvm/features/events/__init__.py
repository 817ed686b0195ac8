"""Each project's events: what its workspaces and builds have done, in one order that a reader can resume."""
