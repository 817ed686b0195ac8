"""How large an image may be."""

# Of its layers: as they are pulled, and again unpacked.
MAX_BYTES = 64 << 30
# Of the holes in its sparse files, which mke2fs reads as zeros.
MAX_HOLE_BYTES = 2 << 40
MAX_LAYERS = 500
MAX_ENTRIES = 2_000_000
MAX_ENV_BYTES = 100_000
MAX_MANIFEST_BYTES = 4 << 20
# Of the manifests in an index that could be the one for this computer.
MAX_VARIANTS = 16
# Of the process that unpacks it.
MAX_MEMORY_BYTES = 4 << 30
