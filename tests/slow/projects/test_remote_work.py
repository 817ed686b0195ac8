"""vim in `keyvm ws shell`, and the host's ssh through `keyvm ws forward`."""

import os
import re
import shutil
import subprocess
import termios
from functools import partial

import pytest
from client.support import KEYVM, keyvm, type_and_await
from harness import wait_until


def with_package(daemon, key, package):
    keyvm(daemon, "ws", "open", key, "--template", "minimal", "--network", "registries")
    workspace = daemon.open(key)
    workspace.sh(f"sudo apt-get update && sudo apt-get install -y --no-install-recommends {package}")
    return workspace


def test_vim_follows_the_window_and_keeps_unsaved_text_through_a_suspend(daemon, key):
    workspace, (ours, theirs) = with_package(daemon, key, "vim-tiny"), os.openpty()
    termios.tcsetwinsize(ours, (30, 100))

    converse = partial(type_and_await, ours)
    command = [*KEYVM, "ws", "shell", key, "--", "vim.tiny", "-N", "note"]
    with subprocess.Popen(command, env=daemon.env, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        try:
            converse(b"", b"[New]")
            converse("i東京\rsecond".encode(), b"second")
            converse(b"\x03", b"\x1b[")
            converse(b":set columns?\r", b"columns=100")
            termios.tcsetwinsize(ours, (40, 120))
            converse(b"", b"\x1b[39;1H")
            workspace.suspend()
            converse(b":set columns?\r", b"columns=120")
            converse(b":wq\r", b"written")
            assert shell.wait(60) == 0
        finally:
            shell.kill()
    os.close(ours)
    os.close(theirs)
    assert workspace.read("note").decode() == "東京\nsecond\n"


@pytest.mark.skipif(not shutil.which("ssh"), reason="the host has no OpenSSH client")
def test_ssh_wakes_a_workspace_through_a_forward(daemon, key, tmp_path):
    workspace, identity = with_package(daemon, key, "openssh-server"), tmp_path / "identity"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", identity], check=True)
    workspace.sh("mkdir -m 700 .ssh")
    workspace.write(".ssh/authorized_keys", identity.with_suffix(".pub").read_bytes())
    workspace.sh("sudo mkdir -p /run/sshd && sudo /usr/sbin/sshd")
    wait_until(lambda: workspace.run("exec 3</dev/tcp/localhost/22").exit_code == 0, "sshd")
    workspace.suspend()
    command = [*KEYVM, "ws", "forward", key, "0:22"]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE, text=True) as forward:
        try:
            port = re.search(r":(\d+)", forward.stdout.readline())[1]
            trust = ["-o", "StrictHostKeyChecking=no", "-o", f"UserKnownHostsFile={tmp_path}/hosts"]
            ssh = ["ssh", "-F", "none", "-i", identity, "-p", port, *trust, "user@127.0.0.1", "whoami; cat"]
            assert subprocess.check_output(ssh, input=b"piped") == b"user\npiped"
        finally:
            forward.kill()
