"""The HTTP edge. It translates; the rules are elsewhere."""
