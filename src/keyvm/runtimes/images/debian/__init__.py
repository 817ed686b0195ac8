"""Fetching, verifying and installing Debian's packages, with none of Debian's tools on the host."""
