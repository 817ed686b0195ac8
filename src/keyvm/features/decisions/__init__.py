"""Choosing between known options with a model."""
