"""axe-core, which finds what makes a page hard to use without sight or a mouse."""

import base64
import functools
import hashlib
import subprocess
import tarfile

from keyvm.common.home import cache_folder

_VERSION = "4.14.1"
_SHA512 = "FHfa+lmNjQZfJz1q8wKqIDwC6DExcHt/pkjNQb09a3NPjCKg2rhu5qb2S4r76ASyFNNtuFooJpZe37OgudVGtQ=="
_FIND = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter((one) => ["serious", "critical"].includes(one.impact))
    .map((one) => `${one.id}: ${one.nodes[0].html} ${one.nodes[0].failureSummary}`)"""


@functools.cache
def _source():
    archive = cache_folder() / "tests" / f"axe-core-{_VERSION}.tgz"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["npm", "pack", "--silent", f"axe-core@{_VERSION}"], cwd=archive.parent, check=True)
    assert hashlib.sha512(archive.read_bytes()).digest() == base64.b64decode(_SHA512)
    with tarfile.open(archive) as package:
        return package.extractfile("package/axe.min.js").read().decode()


def serious_findings(page):
    if not page.evaluate("() => 'axe' in window"):
        page.evaluate(f"() => {{ {_source()} }}")
    return page.evaluate(_FIND)
