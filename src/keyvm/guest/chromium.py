"""Settings for Debian's Chromium, whoever starts it."""

import contextlib
import json

from keyvm.guest.network import etc
from keyvm.protocol.desktop import DEVTOOLS_PORT, MARK

# Some errands have no switch but their address. Chromium refuses to connect to this port.
_NOWHERE = "https://localhost:1"
# The machine is the sandbox. It has no GPU, keyring or UDP, and Chromium's errands must not keep it awake.
_FLAGS = [
    *("--no-sandbox", "--test-type", "--disable-gpu", "--password-store=basic", "--disable-quic"),
    *("--no-first-run", "--no-default-browser-check", "--start-maximized", "--hide-crash-restore-bubble"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-breakpad"),
    f"--gaia-url={_NOWHERE}",
    f"--autofill-server-url={_NOWHERE}",
    f"--component-updater=url-source={_NOWHERE}",
    f"--optimization-guide-service-get-models-url={_NOWHERE}",
]
_POLICY = {"BuiltInDnsClientEnabled": False, "BrowserNetworkTimeQueriesEnabled": False}
_SETTINGS = f"""# Written by keyvm.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS {" ".join(_FLAGS)}"
# So that logins can be filled in on the desktop. A program that drives its own Chromium is left alone.
case "${{{MARK}:+on}} $*" in
*" --headless"* | *" --remote-debugging"* | *" --user-data-dir"*) ;;
on*) CHROMIUM_FLAGS="$CHROMIUM_FLAGS --remote-debugging-port={DEVTOOLS_PORT}" ;;
esac
# In this folder it would hold a deleted file open, which gVisor cannot save.
metrics=${{XDG_CONFIG_HOME:-$HOME/.config}}/chromium/BrowserMetrics
[ -f "$metrics" ] || {{ rm -rf "$metrics"; install -D /dev/null "$metrics"; }}
"""


def configure() -> None:
    # Chromium has its own list of authorities, and does not read the system's.
    policy = _POLICY | {"CACertificates": etc.added_certificates()}
    with contextlib.suppress(OSError):
        etc.replace("/etc/chromium.d/keyvm", _SETTINGS.encode())
        etc.replace("/etc/chromium/policies/managed/keyvm.json", json.dumps(policy).encode())
