"""Host folders for one machine: what its jail holds, and a mount guard over the file server in it."""
