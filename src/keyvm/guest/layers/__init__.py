"""Changes to the root disk as tar files, in which `.wh.NAME` says that NAME is gone, as in OCI images."""
