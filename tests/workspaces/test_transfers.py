"""Folders, links and pictures, into a workspace and out of it."""

import base64
import io
import json
import os
import subprocess

import httpx
import pytest
from client.support import client_of, eventually, keyvm, refused, sh
from harness import refusal
from mcp_servers.workspaces.driver import OnKey, connect
from PIL import Image

LISTING = (
    r"find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort; "
    "cat deep/er/large | cksum; stat -c '%Y %h' run.sh"
)


@pytest.fixture
def workspace(daemon, ws):
    with client_of(daemon) as client:
        yield client.get(ws.key)


@pytest.fixture
def tree(tmp_path):
    (root := tmp_path / "project").joinpath("deep/er").mkdir(parents=True)
    (root / "deep/er/large").write_bytes(os.urandom(3_000_001))
    (root / "run.sh").write_text("#!/bin/sh\n")
    (root / "run.sh").chmod(0o750)
    os.utime(root / "run.sh", (1e9, 1e9))
    os.link(root / "run.sh", root / "deep/twin")
    (root / "empty").mkdir(0o700)
    (root / "né e.txt").touch()
    (root / "inside").symlink_to("deep/er")
    (root / "outside").symlink_to("/etc/hostname")
    return root


def listing(folder):
    return subprocess.check_output(["bash", "-c", LISTING], cwd=folder, text=True).strip()


def encoded(picture, kind, **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.contract
def test_a_folder_goes_in_and_comes_out_the_same(workspace, tree, tmp_path):
    sent, fetched = [], []
    written = workspace.files.upload(tree, "copied/here", on_progress=lambda done: sent.append(done.bytes))
    assert (written.path, written.bytes_written) == ("/home/user/copied/here", 3_000_011)
    assert sh(workspace, LISTING, cwd="copied/here") == listing(tree)
    assert sh(workspace, "find copied ! -user user") == ""
    workspace.suspend()
    size = workspace.files.download(
        "copied/here", tmp_path / "back", on_progress=lambda done: fetched.append(done.bytes)
    )
    assert (listing(tmp_path / "back"), size) == (listing(tree), 3_000_011)
    assert sent[0] < sent[-1] == size == fetched[-1] > fetched[0]
    workspace.resume()


def test_the_command_line_copies_folders_as_cp_does(daemon, workspace, tree, tmp_path):
    assert b"Add -r" in keyvm(daemon, "ws", "cp", str(tree), f"{workspace.key}:", code=1).stderr
    keyvm(daemon, "ws", "cp", "-r", str(tree), f"{workspace.key}:")
    sh(workspace, "echo mine >project/kept")
    keyvm(daemon, "ws", "cp", "-r", f"{tree}/.", f"{workspace.key}:project")
    assert sh(workspace, "cat project/kept; rm project/kept") == "mine"
    (out := tmp_path / "out").mkdir()
    keyvm(daemon, "ws", "cp", "-r", f"{workspace.key}:project", str(out))
    assert listing(out / "project") == listing(tree)


def test_a_damaged_archive_is_refused(ws):
    response = ws.request("PUT", "/files/archive", params={"path": "nowhere"}, content=b"not tar" * 100)
    assert refusal(response) == (422, "validation_failed", "invalid_archive")
    assert refusal(ws.request("GET", "/files/archive", params={"path": "missing"}))[2] == "path_not_found"


def test_a_link_does_one_thing_and_never_shows_a_guests_page(daemon, workspace):
    browser = httpx.Client(trust_env=False, headers={"Origin": "https://app.example"}, timeout=60)
    upload = workspace.files.link("in/pagé 1.html", upload=True, max_bytes=100).url
    workspace.suspend()
    assert "PUT" in browser.options(upload).headers["access-control-allow-methods"]
    assert browser.put(upload, content=b"<script>alert(1)</script>").status_code == 200
    assert refusal(browser.put(upload, content=bytes(101)))[2] == "file_too_large"
    assert browser.get(upload).status_code == 403

    download = keyvm(daemon, "ws", "link", workspace.key, "in/pagé 1.html").stdout.decode().strip()
    page = browser.get(download)
    assert (page.text, page.headers["access-control-allow-origin"]) == ("<script>alert(1)</script>", "*")
    assert (page.headers["content-type"], page.headers["x-content-type-options"]) == (
        "application/octet-stream",
        "nosniff",
    )
    assert page.headers["content-disposition"] == "attachment; filename*=UTF-8''pag%C3%A9%201.html"
    assert "sandbox" in page.headers["content-security-policy"]
    assert browser.put(download, content=b"").status_code == 403
    assert browser.get(download.replace("/files/ey", "/files/fy")).status_code == 403
    brief = workspace.files.link("in/pagé 1.html", ttl_seconds=1).url
    eventually(lambda: browser.get(brief).status_code == 403)
    with refused("not_a_regular_file"):
        workspace.files.link("in")
    assert download.split("/")[-2] not in daemon.log
    browser.close()


@pytest.mark.contract
def test_a_picture_is_scaled_and_turned_upright_in_any_template(workspace):
    (exif := Image.Exif())[0x0112] = 6
    workspace.files.write("photo", encoded(Image.new("RGB", (3200, 1600), "red"), "JPEG", exif=exif))
    photo = workspace.files.picture("photo")
    assert (photo.format, photo.original_width, Image.open(io.BytesIO(photo.data)).size) == (
        "jpeg",
        1600,
        (784, 1568),
    )


def test_read_file_shows_pictures_and_names_other_files(daemon, workspace):
    noise = Image.frombytes("RGB", (1500, 1500), os.urandom(1500 * 1500 * 3))
    contents = {
        "logo.webp": encoded(Image.new("RGBA", (20, 10), "blue"), "WEBP"),
        "noise.png": encoded(noise, "PNG"),
        "cut.png": encoded(noise, "PNG")[:5000],
        "bomb.png": encoded(Image.new("1", (12_000, 12_000)), "PNG"),
        "report": b"%PDF-1.7\n1 0 obj",
        "windows.txt": "text".encode("utf-16"),
        "latin.txt": b"BMW caf\xe9",
    }
    for name, content in contents.items():
        workspace.files.write(name, content)
    with connect(daemon.env) as server:
        tools = OnKey(server, workspace.key)
        for name, kind, width in (("logo.webp", "png", 20), ("noise.png", "jpeg", 1500)):
            described, image = tools.begin("read_file", path=name).result().content
            assert (image.mime_type, json.loads(described.text)["width"]) == (f"image/{kind}", width)
            assert Image.open(io.BytesIO(base64.b64decode(image.data))).width == width
        said = {
            "cut.png": "truncated",
            "bomb.png": "pixels",
            "report": "Portable Document",
            "windows.txt": "UTF-16",
            "/bin/ls": "ELF",
        }
        for name, word in said.items():
            result = tools.call("read_file", path=name)
            assert (result["binary"], "content" in result, word in result["note"]) == (True, False, True), (
                result
            )
        assert tools.call("read_file", path="latin.txt")["content"] == "BMW caf\ufffd"

        everything = base64.b64encode(bytes(range(256))).decode()
        tools.call("write_file", path="bytes", content=everything, encoding="base64")
        assert tools.call("read_file", path="bytes", encoding="base64")["content"] == everything
        assert (
            tools.error("write_file", path="bytes", content="?", encoding="base64")["code"]
            == "invalid_arguments"
        )
        assert httpx.get(tools.call("file_link", path="bytes")["url"], trust_env=False).content == bytes(
            range(256)
        )
