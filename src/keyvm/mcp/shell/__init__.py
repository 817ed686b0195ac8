"""The shell server, which runs a coding agent's commands in one workspace: a client of /v1."""
