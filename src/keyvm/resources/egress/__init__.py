"""Egress policy and proxy."""
