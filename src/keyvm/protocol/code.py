"""What the host and the guest agree on about code cells."""

MAX_CONTEXTS = 16
# A kernel gives a data frame's rows and columns under this media type.
TABLE_TYPE = "application/vnd.keyvm.table+json"
