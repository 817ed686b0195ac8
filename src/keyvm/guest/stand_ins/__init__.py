"""Stand-ins for `rm` and `git`, which come first on the PATH of a workspace with private or protected files.

A private folder is a mount point, which can be emptied but not removed, and a protected file cannot be
removed at all. The stand-ins let the few commands that would trip over that run to their end, or stop them
before they start. They are a convenience: the host enforces every rule without them.
"""
