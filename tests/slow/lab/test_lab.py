"""The runtimes that need KVM, in the lab. Run with -s to follow it, and with -k to choose a part."""

import re

import pytest
from lab import open_lab

pytestmark = pytest.mark.timeout(12 * 3600)
PYTEST = "PYTHONPATH=tests python -m pytest -p at_once -v --tb=short --timeout=3600"


@pytest.fixture(scope="module")
def lab():
    with open_lab() as opened:
        yield opened


@pytest.mark.parametrize("runtime", ["qemu", "microsandbox"])
def test_the_demo_the_contract_and_the_shell_server(lab, runtime):
    assert (
        lab.run(
            "python -m keyvm demo && python -m keyvm stop", KEYVM_RUNTIME=runtime, KEYVM_TEMPLATE="minimal"
        )
        == 0
    )
    assert lab.run(f"{PYTEST} -m 'contract and not heavy'", KEYVM_RUNTIME=runtime) == 0


def test_the_hosts_limits_hold(lab):
    assert lab.run(f"{PYTEST} tests/slow/kvm") == 0


@pytest.mark.parametrize("runtime", ["qemu", "gvisor"])
def test_a_power_cut_loses_nothing_that_was_acknowledged(lab, runtime):
    script, env = "PYTHONPATH=tests python tests/slow/lab/power_cut.py", {"KEYVM_RUNTIME": runtime}
    said = lab.run(f"{script} before", until="ready for the cut", **env)
    lab.cut_power()
    last = re.findall(r"acknowledged (\d+)\n", said)[-1]
    assert lab.run(f"{script} after {last}", **env) == 0
