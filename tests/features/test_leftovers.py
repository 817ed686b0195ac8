"""A daemon removes the half-written files that the one before it was killed over."""

from concurrent.futures import ThreadPoolExecutor

import filelock
import httpx
import pytest
from harness import wait_until


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["/v1/workspaces/{}/export", "/v1/storage/backup"])
def test_an_export_or_a_backup_that_is_cut_short_leaves_nothing(new_daemon, needs, tmp_path, route):
    needs("movable_home")
    daemon = new_daemon()
    workspace = daemon.open()
    (outside := tmp_path / "outside").mkdir()
    (outside / ".theirs.draft").touch()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(daemon.api.post, route.format(workspace.id), json={"path": f"{outside}/copy"})
        wait_until(lambda: len(list(outside.iterdir())) == 2, "the draft")
        daemon.kill()
        assert isinstance(writing.exception(), httpx.TransportError)
    daemon.start()
    assert [path.name for path in (*outside.iterdir(), *daemon.home.glob("staging/*"))] == [".theirs.draft"]
    assert workspace.sh("echo runs") == "runs"


def test_drafts_in_the_home_and_the_cache_go_unless_another_process_is_building_them(new_daemon, tmp_path):
    daemon = new_daemon(start=False, KEYVM_CACHE=tmp_path / "cache")
    cached = tmp_path / "cache/images/v1"
    inside = ["checkpoints/a.draft", "snapshots/v1/a.draft"]
    inside += [f"images/v1/layers-1.{suffix}" for suffix in ("building-x", "draft", "arriving")]
    folders = [*(daemon.home / name for name in inside), cached / "image-1.building-x"]
    files = [daemon.home / "blobs/v1/drafts/a", daemon.home / "api-key.77.draft"]
    kept = [cached / "image-2.building-x/part", daemon.home / "images/v1/layers-2/root.tar"]
    for path in (*files, *kept, *(folder / "part" for folder in folders)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with filelock.FileLock(cached / "image-2.lock"):
        daemon.start()
    assert [path for path in (*folders, *files, *kept) if path.exists()] == kept
