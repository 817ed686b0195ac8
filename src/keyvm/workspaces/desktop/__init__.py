"""A workspace's desktop and its browser."""
