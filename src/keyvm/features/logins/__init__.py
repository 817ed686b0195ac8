"""Logins that people save for agents, which use them without being told them."""
