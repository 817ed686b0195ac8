"""From an OCI image to a root disk. No entry of a layer ever becomes a file on the host."""
