"""What the home's disk is used for, and removing what nothing needs."""
