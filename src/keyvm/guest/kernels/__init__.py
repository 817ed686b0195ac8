"""Jupyter kernels, which run code cells. The agent loads this at the first cell."""
