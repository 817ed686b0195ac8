"""What is built on top of workspaces, such as accounts, billing, ports and builds."""
