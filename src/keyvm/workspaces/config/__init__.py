"""The settings in a workspace's record: its size, its folders and its variables."""
