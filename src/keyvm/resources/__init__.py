"""What workspaces use and share: templates, secrets, volumes and the way out to the network."""
