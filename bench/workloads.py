"""Users' work on each runtime, beside the host and beside runsc alone. All run the same Debian's programs."""

import subprocess
import sys

from bench.rig import Samples, row, table
from keyvm.runtimes.gvisor.command import OPTIONS
from keyvm.runtimes.host.ids import Namespaces
from tests.harness import Daemon

ROUNDS = 7
_PIP = """pip=(/opt/wheels/pip-*.whl); python3 $pip/pip install -q --no-index --no-deps \\
    --root-user-action=ignore --no-warn-script-location /opt/wheels/[!p]*.whl"""
WORK = {
    "CPU loop": "python3 -c 'for n in range(20_000_000): n * n % 7'",
    "300 process starts": "for n in {1..300}; do /bin/true; done",
    "Copy and commit a source tree": """cp -r /usr/lib/python3.13 tree; cd tree; git init -q; git add .
        git -c user.name=a -c user.email=a@b commit -qm all""",
    "`pip install` of local wheels": f"{_PIP} --prefix packages",
    # This installs into /tmp first, which in keyvm is another file system, so it then copies every file.
    "The same with `--target`": f"{_PIP} --target packages",
}
WHEELS = ["pip", "requests", "urllib3", "idna", "certifi", "click", "jinja2", "rich"]
OTHER_OPTIONS = ["--directfs=false", "--platform=ptrace"]


def _timed(work):
    """It times itself, so that starting a sandbox does not count."""
    return f"""set -e; folder=$(mktemp -dp /var/tmp); cd $folder; started=${{EPOCHREALTIME/./}}
        {work}
        echo $((${{EPOCHREALTIME/./}} - started)); rm -rf $folder"""


def _in_tree(prefix, tree, *command):
    jail = ["bwrap", "--unshare-pid", "--bind", tree, "/", "--dev", "/dev", "--proc", "/proc", "--clearenv"]
    jail += ["--setenv", "PATH", "/usr/bin", "--chdir", "/"]
    return lambda script: subprocess.check_output([*prefix, *jail, *command, "bash", "-c", script], text=True)


async def run(_, scratch):
    daemons = [Daemon(scratch / name, KEYVM_RUNTIME=name) for name in ("gvisor", "qemu")]
    namespaces = Namespaces()
    try:
        gvisor, qemu = (daemon.start().open(idle_policy="never") for daemon in daemons)
        tree, images = scratch / "tree", daemons[0].home / "images/v1"
        tree.mkdir()
        subprocess.run(
            ["tar", "-xf", *images.glob("minimal-*/root.tar"), "--exclude=./dev/*"], cwd=tree, check=True
        )
        subprocess.run(["cp", *images.glob("tools-*/usr/bin/runsc"), tree], check=True)
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tree / "opt/wheels"]
        subprocess.run([*download, *WHEELS], check=True)
        for workspace in (gvisor, qemu):
            for wheel in (tree / "opt/wheels").iterdir():
                workspace.write(f"/opt/wheels/{wheel.name}", wheel.read_bytes(), create_parents=True)

        as_root = await namespaces.as_root(None)

        def bare(*options):
            runsc = ["/runsc", "--root=/tmp", "--network=none", "--ignore-cgroups", "--overlay2=none"]
            return _in_tree(
                as_root, tree, "--cap-add", "ALL", *runsc, *OPTIONS, *options, "do", "-force-overlay=false"
            )

        accelerator = daemons[1].api.get("/v1/daemon").json()["accelerator"]
        places = {"host": _in_tree(as_root, tree), "gvisor": gvisor.sh, "bare runsc": bare()}
        _compare(places, {f"qemu, {accelerator}": qemu.sh} | {f"`{one}`": bare(one) for one in OTHER_OPTIONS})
    finally:
        namespaces.close()
        for daemon in daemons:
            daemon.tear_down()


def _compare(judged, beside):
    """Only the places that a target is about are measured in every round."""
    places = judged | beside
    table("Work", "Host, ms", *(f"{name}, x host" for name in list(places)[1:]), "gvisor, x bare runsc")
    for name, work in WORK.items():
        samples = Samples()
        for in_turn in [places, *[judged] * (ROUNDS - 1)]:
            for place, run_script in in_turn.items():
                samples.add(place, int(run_script(_timed(work))) / 1000)
        host, *others = map(samples.median, places)
        overhead = samples.median("gvisor") / samples.median("bare runsc")
        verdict = f"{overhead:.2f}x (1.2x: {'met' if overhead <= 1.2 else 'MISSED'})"
        row(name, f"{host:.0f}", *(f"{one / host:.2f}x" for one in others), verdict)
