"""Machines that no user sees: those of builds, bursts and executions, and the warm pool."""
