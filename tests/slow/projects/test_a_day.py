"""A day's work after `keyvm init`, in click and in Vite's starter project, both from the registries.

The only flag that the day needs here is --network, since a test may reach nothing but the registries.
"""

import re
import resource
import ssl
import subprocess
import sys
import time

import httpx
import pytest
import trustme
from client.support import sh
from harness import wait_until
from mcp_servers.shell.driver import User
from resources.egress.servers import HOST, serving
from slow.projects.git_servers import GitOverHttp, ssh_server
from websockets.sync.client import connect

pytestmark = pytest.mark.timeout(3000)

COMMIT = "git init -qb main; git add -A; git commit -qm first"
HOSTS_PACKAGES = "find .venv node_modules -mindepth 1 -printf '%p %s %T@\\n' 2>/dev/null | sort | cksum"
PRE_COMMIT = """repos:
- repo: local
  hooks: [{id: ruff, name: ruff, entry: ruff format, language: python, additional_dependencies: [ruff], types: [python]}]
"""  # noqa: E501
APP = "from fastapi import FastAPI\napp = FastAPI()\napp.get('/')(lambda: {!r})\n"


def user_of(new_daemon, tmp_path, **env):
    return User(new_daemon(**env).env, tmp_path / "user")


def fetch(tmp_path, script):
    """Runs with the real home folder, which says where the registries are."""
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)


def run(shell, command):
    started = time.monotonic()
    output = shell.ok(command, timeout_ms=600_000)
    print(f"{time.monotonic() - started:6.1f} s  {command[:90]}")
    return output


def save(path, text):
    """Writes a file as agents and editors do, by renaming a new one over it."""
    (draft := path.with_name(f"{path.name}.tmp")).write_text(text)
    draft.rename(path)
    return time.monotonic()


def url_of(shell, job):
    return re.search(r"open it at (\S+)/", shell.read_until(job, "open it at"))[1]


def text_at(url):
    try:
        return httpx.get(url, trust_env=False, timeout=120).text
    except httpx.TransportError:
        return ""


def report(what, since):
    print(f"{time.monotonic() - since:6.2f} s  from the edit until {what}")


def test_python(new_daemon, tmp_path):
    user = user_of(new_daemon, tmp_path)
    project = tmp_path / "click"
    pip = f"{sys.executable} -m uv tool run -q pip"
    fetch(
        tmp_path,
        f"{pip} download -q --no-deps --no-binary click click==8.3.0; tar xf *.gz; mv click-*/ click",
    )
    (project / ".pre-commit-config.yaml").write_text(PRE_COMMIT)
    (project / ".gitignore").write_text(".venv\n__pycache__\nnode_modules\n")
    # The lock file names the public registry.
    (project / "uv.lock").unlink(missing_ok=True)
    fetch(
        project,
        f"{sys.executable} -m uv venv -q; {sys.executable} -m uv pip install -qp .venv -e . pre-commit",
    )
    user.init(project, "--network", "registries")
    user.sh(project, f"{COMMIT}; .venv/bin/pre-commit install; git init -q --bare ../origin.git")
    user.init(project, "--mount", "../origin.git")
    user.sh(project, "git remote add origin $(realpath ../origin.git); git push -qu origin main")
    packages = user.sh(project, HOSTS_PACKAGES)
    assert "ready" in user.sh(project, "keyvm shell-mcp --prepare")

    with user.agent(project) as shell:
        assert "uv, node, npm, gcc" in shell.driver.tools()["shell"].description
        run(shell, "type python pip uv node npm gcc make ssh rg jq less patch unzip gh ss lsof")
        run(shell, "uv venv && uv pip install -e . pytest==8.4.1 pre-commit")
        assert " passed" in run(shell, ".venv/bin/pytest -q")
        run(shell, "pip install -q fastapi uvicorn watchfiles && sudo pip install -qU packaging")

        save(project / "app.py", APP.format("one"))
        url = url_of(shell, job := shell.start("uvicorn app:app --reload"))
        wait_until(lambda: text_at(url) == '"one"', "uvicorn")
        holders = run(shell, "ss -ltnp; lsof -i :8000")
        assert re.search(r':8000 .*"uvicorn",pid=.*\nuvicorn .*:8000 \(LISTEN\)', holders, re.S)
        assert "netlink" not in holders
        for text in ("two", "three"):
            edited = save(project / "app.py", APP.format(text))
            shell.read_until(job, "Reloading")
            report("uvicorn reloads", edited)
            wait_until(lambda text=text: text_at(url) == f'"{text}"', "the new code")
        shell.call("shell_kill", job_id=job)

        assert "reformatted" in run(shell, "git switch -qc feature && git add -A && ! git commit -m app")
        run(shell, "git commit -qam app && echo '# more' >>app.py && git stash -q")
        run(shell, "git switch -q main && echo news >NEWS && git add NEWS && git commit -qm news")
        run(shell, "git switch -q feature && git rebase main && git stash pop && git commit -qam more")
        run(shell, "git push -u origin feature")

        run(shell, "sudo apt-get install postgresql")
        run(shell, "sudo service postgresql start && sudo -u postgres createuser -d user && createdb")
        assert "Peer authentication failed" in run(shell, "! psql -U postgres -c ''")
        run(shell, "psql -c 'create table t as select generate_series(1, 100000) n'")
        started = run(shell, "psql -Atc 'select pg_postmaster_start_time()'")
        name = user.sh(project, "keyvm shell-mcp --check").split()[1]
        user.sh(project, f"keyvm ws suspend {name}")
        answer = run(shell, "psql -Atc 'select current_user, count(*), pg_postmaster_start_time() from t'")
        assert answer == f"user|100000|{started}"

    assert user.sh(project, "git status --porcelain; git fsck --no-dangling") == ""
    log = user.sh(tmp_path / "origin.git", "git log --format='%s by %an' feature")
    assert log.splitlines() == [f"{subject} by Ada Example" for subject in ("more", "app", "news", "first")]
    assert user.sh(project, HOSTS_PACKAGES) == packages
    assert user.sh(project, ".venv/bin/python -Bc 'import click; print(click.__file__)'").startswith(
        str(project)
    )


@pytest.mark.parametrize(("runtime", "files"), [("gvisor", 0), ("gvisor", 100_000), ("qemu", 0)])
def test_node(new_daemon, tmp_path, runtime, files):
    user = user_of(new_daemon, tmp_path, KEYVM_RUNTIME=runtime)
    project = tmp_path / "app"
    fetch(tmp_path, "npm pack --silent create-vite@7; tar xf *.tgz; mv package/template-vanilla-ts app")
    fetch(project, "mv _gitignore .gitignore; echo .keep >>.gitignore; npm install --silent")
    # Vite would take one of the host's descriptors for each file. keyvm watches the whole tree in any case.
    if files > resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2:
        (project / "vite.config.js").write_text(
            "export default {server: {watch: {ignored: ['**/.keep/**']}}}"
        )
    user.init(project, "--network", "registries")
    user.sh(project, COMMIT)
    for number in range(files):
        (folder := project / f".keep/{number // 1000}/{number // 20}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").touch()
    packages = user.sh(project, HOSTS_PACKAGES)
    user.sh(project, "keyvm shell-mcp --prepare")
    counter = project / "src/counter.ts"
    original = counter.read_text()

    with user.agent(project) as shell:
        run(shell, "npm ci && npm run build")
        url = url_of(shell, vite := shell.start("npm run dev"))
        wait_until(lambda: "count is" in text_at(f"{url}/src/counter.ts"), "Vite")
        token = re.search(r'wsToken = "(.*?)"', text_at(f"{url}/@vite/client"))[1]
        checker = shell.start("npx tsc --watch --noEmit --preserveWatchOutput")
        shell.read_until(checker, "Found 0 errors")
        with connect(f"ws{url[4:]}/?token={token}", subprotocols=["vite-hmr"], proxy=None) as browser:
            assert "connected" in browser.recv(60)
            for word in ("total", "sum", "tally"):
                text_at(f"{url}/src/counter.ts")
                edited = save(counter, original.replace("count is", f"{word} is"))
                assert "reload" in browser.recv(300)
                report("Vite tells the browser", edited)
                assert f"{word} is" in text_at(f"{url}/src/counter.ts")
                shell.read_until(checker, "Found 0 errors")
        for name in ("counter.ts", "new/deep.ts"):
            (project / "src/new").mkdir(exist_ok=True)
            edited = save(project / "src" / name, f"{original}\nexport const wrong: number = ''\n")
            seen = shell.read_until(checker, "change detected")
            report("tsc compiles", edited)
            assert f"src/{name}(" in seen or shell.read_until(checker, f"src/{name}(")
        user.sh(project, "rm -r src/new; git checkout -q .")
        shell.read_until(checker, "Found 0 errors")
        for job in (vite, checker):
            shell.call("shell_kill", job_id=job)
    assert user.sh(project, "git status --porcelain") == ""
    assert user.sh(project, HOSTS_PACKAGES) == packages


def test_pushes_over_ssh_and_https_without_the_credentials(new_daemon, tmp_path, tmp_path_factory):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    user = user_of(
        new_daemon, tmp_path, KEYVM_EGRESS_PERMIT="127.0.0.1", REQUESTS_CA_BUNDLE=tmp_path / "ca.pem"
    )
    project = tmp_path / "project"
    user.sh(
        tmp_path, "git init -q --bare served.git; mkdir project ~/.ssh; ssh-keygen -qt ed25519 -N '' -f key"
    )
    user.env["SSH_AUTH_SOCK"] = str(socket := tmp_path_factory.mktemp("ssh") / "agent")
    with (
        ssh_server(tmp_path, (tmp_path / "key.pub").read_text()) as (port, host_key),
        serving(GitOverHttp, tls=tls) as https,
        subprocess.Popen(["ssh-agent", "-Da", socket], stdout=subprocess.DEVNULL) as agent,
    ):
        try:
            https.root, https.token = tmp_path, "the-real-token"
            wait_until(socket.exists, "the agent")
            (user.home / ".ssh/known_hosts").write_text(f"[{HOST}]:{port} {host_key}")
            user.sh(
                tmp_path,
                f"ssh-add -q key; echo {https.token} | keyvm secret set TOKEN --host {HOST}:{https.port}",
            )
            user.init(project, "--network", "allowlist", "--allow", HOST)
            user.sh(project, f"{COMMIT}; keyvm shell-mcp --prepare")
            pushes = [
                f"git push ssh://git@{HOST}:{port}/served.git main:over-ssh",
                f"git push https://{HOST}:{https.port}/served.git main:over-https",
            ]
            with user.agent(project) as shell:
                for push in pushes:
                    assert "[exit code 128]" in shell(push)
            user.init(project, "--ssh-agent", "--secret", "TOKEN")
            with user.agent(project) as shell:
                for push in pushes:
                    run(shell, push)
                assert https.token not in shell.ok("env; git config --list; cat ~/.keyvm/* ~/.ssh/*")
        finally:
            agent.terminate()
    assert user.sh(tmp_path / "served.git", "git branch").split() == ["over-https", "over-ssh"]


def test_pip_replaces_debians_packages_in_a_recipe_and_apt_still_removes_them(client, key, tmp_path):
    packages = {"apt": ["python3-typing-extensions"], "pip": ["fastapi", "typing_extensions>=4.15"]}
    client.templates.wait(
        client.templates.build(
            "with-fastapi", {"base": "default", "build": {"packages": packages}}, publish=True
        ).id
    )
    workspace = client.open(key, template="with-fastapi", egress={"mode": "registries"})
    where = "python -c 'import fastapi, typing_extensions as t; print(t.__file__)'"
    assert sh(workspace, where).startswith("/usr/local/")
    sh(workspace, f"sudo apt-get purge -y python3-typing-extensions && {where}")
    assert sh(workspace, "find /usr/lib/python3/dist-packages -maxdepth 1 -name 'typing_extensions*'") == ""
