"""The hook's command for Windows, in a real PowerShell. Without one on the PATH, this needs micromamba."""

import shutil
import subprocess

from mcp_servers.shell.test_init import check_hook


def test_powershell_denies_the_hosts_shell_and_whatever_it_cannot_decide(tmp_path, tmp_path_factory):
    if not (powershell := shutil.which("pwsh")):
        prefix = tmp_path_factory.mktemp("powershell") / "env"
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, *channel, "powershell"], check=True)
        powershell = prefix / "bin/pwsh"
    check_hook(tmp_path, [powershell, "-NoProfile", "-c"], "windows")
