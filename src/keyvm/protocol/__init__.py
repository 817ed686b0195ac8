"""What host and guest say to each other: frames, streams over them, and messages over streams."""

# Saved machines keep their agent, so the host must go on speaking every version that was released.
AGENT_VERSION = 3
# Where a guest that must dial the host does so.
VSOCK_PORT = 5005
