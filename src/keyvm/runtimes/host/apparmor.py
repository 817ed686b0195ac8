"""Letting keyvm's sandboxes use user namespaces where AppArmor restricts them, as on Ubuntu.

The system's bubblewrap may have a profile that denies capabilities to its children, and a second profile on
the same path would break it for every program. So keyvm's profile is for a copy, which only root can change.
"""

import filecmp
import shlex
import shutil
from pathlib import Path

from keyvm.runtimes.host.findings import Finding
from keyvm.runtimes.host.programs import OWN_BUBBLEWRAP

PROFILE_FILE = Path("/etc/apparmor.d/keyvm-bwrap")
_PROFILE = (
    "abi <abi/4.0>, include <tunables/global> "
    f"profile keyvm-bwrap {OWN_BUBBLEWRAP} flags=(unconfined) {{ userns, }}"
)
# The copy comes last, since keyvm uses it as soon as it exists.
INSTALL = (
    f"echo {shlex.quote(_PROFILE)} >{PROFILE_FILE} && apparmor_parser --replace {PROFILE_FILE} && "
    f'install -D -m 755 "$(command -v bwrap)" {OWN_BUBBLEWRAP}'
)
UNINSTALL = f"apparmor_parser --remove {PROFILE_FILE}; rm -rf {PROFILE_FILE} {Path(OWN_BUBBLEWRAP).parent}"


def is_installed() -> bool:
    return PROFILE_FILE.exists() or Path(OWN_BUBBLEWRAP).exists()


def check_profile() -> Finding:
    """Check a profile that the user has agreed to before, so that `keyvm setup` may mend it unasked."""
    subject = "AppArmor profile"
    if not PROFILE_FILE.exists() or OWN_BUBBLEWRAP not in PROFILE_FILE.read_text():
        return Finding(subject, "keyvm's profile is missing, or is on the system's bubblewrap.", INSTALL)
    if not Path(OWN_BUBBLEWRAP).exists() or not filecmp.cmp(
        str(shutil.which("bwrap")), OWN_BUBBLEWRAP, shallow=False
    ):
        return Finding(subject, "keyvm's copy of bubblewrap is not the system's current one.", INSTALL)
    return Finding(subject)
