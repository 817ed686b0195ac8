"""Sets up coding agents to use the shell server in place of their own shell."""
