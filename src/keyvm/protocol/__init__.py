"""What host and guest say to each other: frames, streams over them, and messages over streams."""

# Saved machines keep their agent, so the host must go on speaking every version that was released.
AGENT_VERSION = 3
# A guest that must dial the host uses this port.
VSOCK_PORT = 5005
