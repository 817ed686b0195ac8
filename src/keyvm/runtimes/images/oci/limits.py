"""How large an image may be."""

# This limits the layers as they are pulled, and again when they are unpacked.
MAX_BYTES = 64 << 30
# This limits the holes in sparse files, which mke2fs reads as zeros.
MAX_HOLE_BYTES = 2 << 40
MAX_LAYERS = 500
MAX_ENTRIES = 2_000_000
MAX_ENV_BYTES = 100_000
MAX_MANIFEST_BYTES = 4 << 20
# This limits the manifests in an index that could be the one for this computer.
MAX_VARIANTS = 16
# This limits the process that unpacks the image.
MAX_MEMORY_BYTES = 4 << 30
