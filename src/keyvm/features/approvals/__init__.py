"""Requests from agents to people, and the policy that answers some of them."""
