"""What a guest may write into a repository that the host's git uses too."""
