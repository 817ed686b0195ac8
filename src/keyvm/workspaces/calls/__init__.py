"""Calls to the agent in a workspace, such as commands and file transfers. None of them is stored."""
