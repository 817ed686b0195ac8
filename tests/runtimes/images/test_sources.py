"""Where images come from: names, platforms, logins, digests, the cache and broken pulls."""

import asyncio
import base64
import json
import os
import random
import shutil
import traceback

import pytest
from runtimes.images.building import (
    ARCHITECTURE,
    TOKEN_BASH,
    Image,
    Index,
    blob_path,
    digest,
    file,
    layer,
    write_archive,
    write_layout,
)
from runtimes.images.registry import LOGIN, PASSWORD, USER, Registry

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.oci import skopeo
from keyvm.runtimes.images.oci.references import RegistryImage, parse_reference

NOISE = file("noise", random.Random(0).randbytes(1 << 20))
DIGEST = digest(b"")


def version(text, *more, **options):
    return Image(layer(TOKEN_BASH, file("version", text.encode()), *more), **options)


@pytest.mark.parametrize(
    ("text", "parts", "on_loopback"),
    [
        ("ubuntu", (None, "ubuntu", "latest", None), False),
        ("ubuntu:24.04", (None, "ubuntu", "24.04", None), False),
        ("localhost:5000", (None, "localhost", "5000", None), False),
        ("docker://a-b/c_d.e:V1", (None, "a-b/c_d.e", "V1", None), False),
        (f"host:5000/a/b:1@{DIGEST}", ("host:5000", "a/b", "1", DIGEST), False),
        ("LocalHost/a", ("localhost", "a", "latest", None), True),
        ("[::1]:5000/a", ("[::1]:5000", "a", "latest", None), True),
        ("127.0.0.1.example.test/a", ("127.0.0.1.example.test", "a", "latest", None), False),
    ],
)
def test_references_read_as_in_docker(text, parts, on_loopback):
    assert parse_reference(text) == RegistryImage(*parts)
    assert parse_reference(text).is_on_loopback == on_loopback


@pytest.mark.parametrize(
    "text",
    ["Ubuntu", "a b", "a:", "-a", "a@sha256:12", "oci:here", "dir:/etc", f"me:{PASSWORD}@localhost/a"],
)
def test_a_malformed_reference_is_refused(text):
    with pytest.raises(KeyvmError) as caught:
        parse_reference(text)
    assert caught.value.reason == "invalid_image_reference"
    assert PASSWORD not in str(caught.value)


def test_a_wrong_name_or_tag_or_path_is_not_found(importer, registry, tmp_path):
    pushed = registry.push("unauthorized:1", version("1"))
    layout = write_layout(tmp_path / "layout", one=version("1"))
    archive = write_archive(tmp_path / "app.tar", one=version("1"))
    remote = [f"{pushed}0", f"{registry.host}/absent:1", f"{registry.host}/unauthorized@{DIGEST}"]
    os.mkfifo(tmp_path / "app.tar.pipe")
    for wrong in (*remote, f"{layout}:two", f"{layout}s", f"{archive}:app:two", f"{archive}.pipe"):
        error = importer.refusal(wrong)
        assert (error.reason, error.message) == ("image_not_found", f"There is no image {wrong}.")
    assert importer.refusal(f"oci:{tmp_path}").reason == "image_unreadable"
    assert importer.refusal(f"docker-archive:{tmp_path}/layout/index.json").reason == "image_unreadable"


def test_a_cached_image_is_not_pulled_again_until_its_tag_moves(importer, registry, relay):
    registry.push("moving", version("1"))
    reference = f"{relay.host}/moving"
    first = importer(reference)
    relay.requests.clear()
    assert importer(reference) == first
    shutil.rmtree(importer.home)
    assert importer(reference) == first
    shutil.rmtree(importer.cache)
    assert importer(reference) == first
    assert relay.requests
    assert not relay.blob_requests
    registry.push("moving", version("2"))
    assert importer.read(reference) == "2"
    assert importer.read(f"{reference}:latest@{digest(version('1').manifest)}") == "1"


def test_opens_at_once_share_one_pull(importer, registry, relay):
    image = version("1")
    registry.push("shared", image)

    async def race():
        return await asyncio.gather(*(importer.start(f"{relay.host}/shared") for _ in range(3)))

    assert len({base.folder for base in asyncio.run(race())}) == 1
    assert sum(digest(image.blobs[1]) in line for line in relay.requests) == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("offline", "registry_unreachable"),
        ("busy", "registry_unreachable"),
        ("limited", "registry_rate_limited"),
    ],
)
def test_without_its_registry_a_cached_image_opens(importer, registry, relay, fault, reason):
    registry.push("kept", version("1"))
    first = importer(f"{relay.host}/kept")
    relay.fault = fault
    shutil.rmtree(importer.home)
    assert importer(f"{relay.host}/kept:latest") == first
    assert "as it was last pulled" in importer.steps[-1]
    assert importer.refusal(f"{relay.host}/kept:other").reason == reason


def test_a_known_digest_needs_no_request(importer, registry, relay):
    registry.push("pinned", image := version("1"))
    first = importer(reference := f"{relay.host}/pinned@{digest(image.manifest)}")
    relay.requests.clear()
    assert importer(reference) == first
    assert not relay.requests


def test_local_images_are_chosen_by_name_and_noticed_when_rewritten(importer, tmp_path):
    for write, path, name in (
        (write_layout, tmp_path / "a b", "b"),
        (write_archive, tmp_path / "t", "app:b"),
    ):
        reference = write(path, a=version("1"))
        assert importer.read(reference) == "1"
        write(path, a=version("2"))
        assert importer.read(reference) == "2"
        write(path, a=version("1"), b=version("2"))
        assert importer.refusal(reference).reason == "image_ambiguous"
        assert importer.read(f"{reference}:{name}") == "2"
    assert importer.read(f"{reference}:app:a") == "1"


def test_the_hosts_platform_is_chosen(importer, registry, relay, tmp_path):
    foreign = version("foreign", architecture="s390x")
    both = Index(foreign, version("ours"))
    assert importer.read(registry.push("both", both)) == "ours"
    shutil.rmtree(importer.home)
    shutil.rmtree(importer.cache)
    assert importer.read(write_layout(tmp_path / "layout", a=both)) == "ours"
    for image in (foreign, Index(foreign)):
        registry.push("foreign", image)
        error = importer.refusal(f"{relay.host}/foreign")
        assert error.reason == "image_platform_mismatch"
        assert error.message == f"The image is for linux/s390x, and this computer runs linux/{ARCHITECTURE}."
    assert not any(digest(foreign.blobs[1]) in line for line in relay.requests)


@pytest.mark.parametrize("part", ["layer", "config", "manifest", "child manifest"])
def test_every_part_of_a_layout_is_checked_against_its_digest(importer, tmp_path, part):
    image = version("1", Env=["A=1"])
    reference = write_layout(tmp_path / "layout", a=Index(image) if part == "child manifest" else image)
    original, forged = {
        "layer": (image.blobs[1], image.blobs[1][:4] + b"\1" + image.blobs[1][5:]),
        "config": (image.config, image.config.replace(b"A=1", b"A=2")),
    }.get(part, (image.manifest, image.manifest.replace(b": ", b":\t")))
    blob_path(tmp_path / "layout", original).write_bytes(forged)
    assert importer.refusal(reference).reason == "image_damaged"


def test_layers_are_checked_against_the_configuration(importer, tmp_path):
    image = version("1", diff_ids=[DIGEST])
    for reference in (write_layout(tmp_path / "layout", a=image), write_archive(tmp_path / "t", a=image)):
        error = importer.refusal(reference)
        assert (error.reason, "digest" in error.message) == ("image_damaged", True)


@pytest.mark.parametrize(
    ("change", "copies", "reason"),
    [
        ({"size": 65 << 30}, 1, "image_too_large"),
        ({}, 501, "image_too_large"),
        (None, 1, "image_unsupported"),
    ],
)
def test_a_manifest_is_judged_before_any_layer_is_fetched(importer, relay, tmp_path, change, copies, reason):
    image = version("1")
    manifest = json.loads(image.manifest)
    foreign = {"URLs": [f"http://{relay.host}/elsewhere"]}
    manifest["layers"] = [manifest["layers"][0] | (foreign if change is None else change)] * copies
    image.manifest = json.dumps(manifest).encode()
    for top in (image, Index(image)):
        assert importer.refusal(write_layout(tmp_path / "layout", a=top)).reason == reason
    assert not relay.requests
    assert not any("pulling" in step for step in importer.steps)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("cut", "image_pull_interrupted"), ("stall", "image_pull_interrupted"), ("corrupt", "image_damaged")],
)
def test_a_broken_pull_keeps_nothing_and_the_next_works(
    importer, registry, relay, monkeypatch, fault, reason
):
    registry.push("large", version("1", NOISE))
    relay.fault = fault
    with monkeypatch.context() as patch:
        if fault == "stall":
            patch.setattr(skopeo, "STALL_SECONDS", 1)
        assert importer.refusal(f"{relay.host}/large").reason == reason
    relay.fault = None
    assert importer.read(f"{relay.host}/large") == "1"


def test_a_pull_reports_progress_and_can_be_cancelled(importer, registry, relay):
    registry.push("large", version("1", NOISE))
    relay.fault = "stall"

    async def cancel_midway():
        pull = asyncio.create_task(importer.start(f"{relay.host}/large"))
        while not any("0.5 of 1.0 MB" in step for step in importer.steps):
            assert not (await asyncio.wait([pull], timeout=0.05))[0]
        pull.cancel()
        await asyncio.wait([pull])

    asyncio.run(cancel_midway())
    assert not importer.contents()


def test_other_hosts_get_tls_alone_through_the_hosts_proxy(importer, relay, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://{USER}:{PASSWORD}@{relay.host}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    error = importer.refusal("registry.test:5000/app")
    assert error.reason == "registry_unreachable"
    assert PASSWORD not in str(error)
    assert set(relay.requests) == {"CONNECT registry.test:5000"}


@pytest.fixture(scope="module")
def private(debian, tmp_path_factory):
    with Registry(debian, tmp_path_factory.mktemp("private"), private=True) as registry:
        registry.push("secret", version("1"))
        yield registry


@pytest.mark.parametrize("kept_in", ["auths", "credHelpers", "credsStore"])
def test_the_users_docker_login_is_used_and_never_shown(importer, private, tmp_path, monkeypatch, kept_in):
    reference, docker = f"{private.host}/secret", tmp_path / "docker"
    error = importer.refusal(reference)
    assert (error.reason, f"docker login {private.host}" in error.hint) == ("image_access_denied", True)
    docker.mkdir()
    monkeypatch.setenv("PATH", str(docker), prepend=":")

    def log_in(password, exit_code=0):
        login = base64.b64encode(f"{USER}:{password}".encode()).decode()
        config = {
            "auths": {"auths": {private.host: {"auth": login}}},
            "credHelpers": {"credHelpers": {private.host: "test"}},
            "credsStore": {"auths": {private.host: {}}, "credsStore": "test"},
        }[kept_in]
        (docker / "config.json").write_text(json.dumps(config)[: -1 if exit_code else None])
        answer = json.dumps({"Username": USER, "Secret": password})
        helper = docker / "docker-credential-test"
        helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {private.host}' ] && echo '{answer}'\n")
        helper.chmod(0o755)
        if exit_code and kept_in != "auths":
            (docker / "config.json").write_text(json.dumps(config))
            helper.write_text(f"#!/bin/sh\necho 'locked: {password}'; exit {exit_code}\n")

    log_in(f"{PASSWORD}-wrong")
    errors = [importer.refusal(reference)]
    log_in(PASSWORD, exit_code=1)
    errors.append(importer.refusal(reference))
    assert [error.reason for error in errors] == ["image_access_denied", "image_credentials_unreadable"]
    log_in(PASSWORD)
    assert importer.read(reference) == "1"
    shown = repr((importer.steps, [(traceback.format_exception(error), error.details) for error in errors]))
    assert PASSWORD not in shown
    assert LOGIN not in shown


def test_a_docker_configuration_from_another_editor_reads_the_same(importer, registry, private, tmp_path):
    path = tmp_path / "docker/config.json"
    path.parent.mkdir()
    host, public = private.host.replace("127.0.0.1", "localhost"), registry.push("public", version("2"))
    path.touch()
    assert importer.read(public) == "2"
    config = {"Auths": {f"https://{host.upper()}/v1/": {"Auth": LOGIN}}, "credHelpers": None}
    path.write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert importer.read(f"{host}/secret") == "1"
    assert importer.read(public) == "2"
