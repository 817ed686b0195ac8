"""The files that machines are made of, built from Debian and named by their content."""
