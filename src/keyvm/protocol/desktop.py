"""What the daemon and the guest agree on about the desktop."""

DISPLAY = ":0"
# A command with this variable can open windows.
MARK = "KEYVM_DESKTOP"
VARIABLES = {"DISPLAY": DISPLAY, MARK: "1", "XENVIRONMENT": "/dev/shm/keyvm-desktop/resources"}
# A viewer's port depends on whether it is interactive.
VIEWER_PORTS = {False: 61002, True: 61003}
# The desktop's Chromium takes DevTools commands at this port, on the guest's loopback.
DEVTOOLS_PORT = 61004
