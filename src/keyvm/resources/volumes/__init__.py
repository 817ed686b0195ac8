"""Volumes: folders of the home that several workspaces mount."""
