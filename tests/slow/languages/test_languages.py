"""These install packages from the host's registries."""

import asyncio

import pytest
from client.support import sh
from mmdebstrap import bootstrap
from resources.templates.recipes import build

from keyvm.common.home import cache_folder
from keyvm.runtimes.images.archives import write_docker_archive
from keyvm.runtimes.images.store import ImageStore, Recipe

pytestmark = pytest.mark.timeout(3600)
VERSIONS = {
    "python": "python3 --version; python3 -m venv /tmp/v",
    "node": "node --version",
    "go": "go version",
    "rust": "echo 'fn main() {}' >a.rs; rustc a.rs; ./a; cargo --version",
    "java": "javac --version",
}


@pytest.fixture
def debian_image(tmp_path):
    async def make(build):
        write_docker_archive(await bootstrap(build, ["bash"], "--variant=minbase"), build.output / "a.tar")

    found = asyncio.run(
        ImageStore(tmp_path / "shelf", cache_folder()).get(Recipe("test-debian", "minbase", make), print)
    )
    return f"docker-archive:{found / 'a.tar'}"


@pytest.mark.parametrize(
    ("language", "version"),
    [("python", "3.13"), ("node", "20"), ("go", "1.24"), ("rust", "1.85"), ("java", "21"), ("java", "25")],
)
def test_a_language_has_the_version_that_is_offered(client, key, name, language, version):
    build(client, name, build={"languages": [{"id": language, "version": version}]})
    assert f"{version}." in sh(client.open(key, template=name), f"set -e; {VERSIONS[language]}")
    assert [(one.id, one.version) for one in client.templates.languages(name).data if one.included] == [
        (language, version)
    ]


def test_packages_bring_their_own_managers(client, key, name, tmp_path, monkeypatch):
    (tmp_path / "requirements.txt").write_text("six\r\n")
    monkeypatch.chdir(tmp_path)
    pip = {"packages": ["idna>=3"], "requirements": ["/opt/requirements.txt"]}
    files = [{"from": "requirements.txt", "to": "/opt/requirements.txt"}]
    build(client, name, build={"packages": {"apt": ["jq"], "pip": pip, "npm": ["semver"]}, "files": files})
    assert (
        sh(client.open(key, template=name), "python3 -c 'import idna, six' && semver 1.2.3 | jq -R")
        == '"1.2.3"'
    )


def test_our_own_recipe_builds_on_a_plain_debian_image(client, key, name, debian_image):
    recipe = client.templates.recipe("minimal", 1).recipe | {"image": debian_image}
    client.templates.wait(client.templates.build(name, recipe, publish=True).id)
    assert sh(client.open(key, template=name), "git --version >/dev/null && sudo id -u", user="user") == "0"
