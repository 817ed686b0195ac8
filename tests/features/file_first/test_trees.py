"""The tree against the host's own file system, with no machine."""

import os
import shutil
import stat

from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.features.file_first.checkout import Checkout
from keyvm.features.file_first.nodes import EMPTY, Trees, blobs_below
from keyvm.store.blobs import Blobs

NAMES = st.sampled_from(["a", "b", "a.b", "\udcff", "é"])
LEAVES = st.tuples(st.binary(max_size=2), st.sampled_from([0o644, 0o755, 0o400])) | st.sampled_from(
    ["a", "/etc", ".."]
)
TREES = st.dictionaries(
    NAMES, st.recursive(LEAVES, lambda inner: st.dictionaries(NAMES, inner, max_size=3), max_leaves=5)
)


def fill(folder, tree):
    for name, node in tree.items():
        if isinstance(node, dict):
            (folder / name).mkdir()
            fill(folder / name, node)
        elif isinstance(node, str):
            (folder / name).symlink_to(node)
        else:
            (folder / name).write_bytes(node[0])
            (folder / name).chmod(node[1])


def read(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return {one.name: read(one) for one in path.iterdir()}
    return path.read_bytes(), stat.S_IMODE(path.stat().st_mode)


def flat(tree, prefix="/home/user"):
    for name, node in tree.items():
        yield f"{prefix}/{name}", "folder" if isinstance(node, dict) else node
        if isinstance(node, dict):
            yield from flat(node, f"{prefix}/{name}")


@settings(max_examples=25)
@given(first=TREES, second=TREES)
def test_any_tree_is_kept_compared_and_brought_back(tmp_path_factory, first, second):
    scratch = tmp_path_factory.mktemp("trees")
    trees, roots = Trees(Blobs(scratch / "blobs")), []
    for number, tree in enumerate((first, second)):
        checkout = Checkout(trees, scratch / str(number))
        checkout.check_out(EMPTY)
        fill(checkout.folder, tree)
        roots.append(checkout.store_changes(1))
    checkout.check_out(roots[0])
    assert (read(checkout.folder), checkout.store_changes(1)) == (first, roots[0])

    before, after = dict(flat(first)), dict(flat(second))
    differing = {path for path in before | after if before.get(path) != after.get(path)}
    expected = {
        path: "added" if path not in before else "modified" if path in after else "deleted"
        for path in differing
    }
    assert {path: change for path, change, _ in trees.changes(*roots)} == expected
    assert blobs_below(trees.blobs, roots) - {EMPTY} == {path.name for path in trees.blobs.all()}
    shutil.rmtree(scratch)
