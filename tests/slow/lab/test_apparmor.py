"""Set-up under the AppArmor profile with which Ubuntu 25.04 and later confine bubblewrap."""

import pytest
from lab import open_lab

pytestmark = pytest.mark.timeout(3600)
RESTRICT = """
mountpoint -q /sys/kernel/security || mount -t securityfs securityfs /sys/kernel/security
cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d
apparmor_parser --replace /etc/apparmor.d/bwrap-userns-restrict
"""
AS_RELEASED = """
echo 'abi <abi/4.0>, include <tunables/global>
profile keyvm-bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' >/etc/apparmor.d/keyvm-bwrap
apparmor_parser --replace /etc/apparmor.d/keyvm-bwrap
"""
LABEL = "bwrap --unshare-user --dev-bind / / cat /proc/self/attr/current"


def test_keyvm_gets_a_profile_of_its_own_and_leaves_the_systems_alone():
    with open_lab() as lab:

        def as_root(script):
            return lab.workspace.sh(f"set -e; {script}", timeout_ms=600_000)

        def doctor():
            command = "python -m keyvm doctor; echo finished with $?"
            return lab.run(command, until="finished with", KEYVM_RUNTIME="gvisor")

        def apply_fix(problem):
            said = doctor()
            assert problem in said
            as_root(
                next(line for line in said.splitlines() if "apparmor_parser" in line).partition("as root, ")[
                    2
                ]
            )

        as_root(RESTRICT)
        confined = as_root(LABEL)
        assert "unpriv_bwrap" in confined
        apply_fix("MISSING User namespaces: AppArmor")
        assert "Runtime: gvisor, on systrap" in doctor()
        assert as_root(LABEL) == confined

        as_root(f"rm -r /usr/local/libexec/keyvm; {AS_RELEASED}")
        assert as_root(LABEL) != confined
        apply_fix("MISSING AppArmor profile")
        assert "Runtime: gvisor, on systrap" in doctor()
        assert as_root(LABEL) == confined
