"""Layers, images, OCI layouts and `docker save` archives, made from nothing."""

import gzip
import hashlib
import io
import json
import tarfile

from keyvm.runtimes.host.architecture import this_architecture

ARCHITECTURE = this_architecture().debian
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def entry(name, kind, content=b"", **fields):
    header = tarfile.TarInfo(name)
    header.type, header.size, header.mode = kind, len(content), 0o755
    for field, value in fields.items():
        setattr(header, field, value)
    return header, content


def file(name, content=b"", mode=0o644, **fields):
    return entry(name, tarfile.REGTYPE, content, mode=mode, **fields)


def folder(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def layer(*entries, format=tarfile.PAX_FORMAT):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=format, encoding="utf-8") as archive:
        for header, content in entries:
            archive.addfile(header, io.BytesIO(content))
    return output.getvalue()


# Enough for an import, though not for a machine.
TOKEN_BASH = file("bin/bash", b"#!", 0o755)


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def describe(media_type, content):
    return {"mediaType": media_type, "digest": digest(content), "size": len(content)}


def gzipped(content):
    return "+gzip", gzip.compress(content, 1, mtime=0)


def plain(content):
    return "", content


class Image:
    media_type = MANIFEST
    children = ()

    def __init__(self, *layers, packers=None, architecture=ARCHITECTURE, diff_ids=None, **config):
        self.layers, self.architecture = layers, architecture
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(one) for one in layers]}
        settings = {"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs}
        self.config = json.dumps(settings).encode()
        packed = [pack(one) for pack, one in zip(packers or [gzipped] * len(layers), layers, strict=True)]
        self.blobs = [self.config, *(blob for _, blob in packed)]
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe("application/vnd.oci.image.config.v1+json", self.config),
            "layers": [
                describe(f"application/vnd.oci.image.layer.v1.tar{end}", blob) for end, blob in packed
            ],
        }
        self.manifest = json.dumps(manifest).encode()


class Index:
    media_type = INDEX
    blobs = ()

    def __init__(self, *children):
        self.children = children
        manifests = [
            describe(MANIFEST, one.manifest) | {"platform": {"os": "linux", "architecture": one.architecture}}
            for one in children
        ]
        self.manifest = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).encode()


def blob_path(layout, content):
    return layout / "blobs" / digest(content).replace(":", "/")


def write_layout(path, **tagged):
    (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    for top in tagged.values():
        for image in (top, *top.children):
            for content in (image.manifest, *image.blobs):
                blob_path(path, content).write_bytes(content)
    manifests = [
        describe(image.media_type, image.manifest)
        | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        for tag, image in tagged.items()
    ]
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{path}"


def write_archive(path, **tagged):
    members, listing = [], []
    for tag, image in tagged.items():
        config, *layers = [file(digest(content)[7:], content) for content in (image.config, *image.layers)]
        members += [config, *layers]
        names = [header.name for header, _ in layers]
        listing.append({"Config": config[0].name, "RepoTags": [f"app:{tag}"], "Layers": names})
    path.write_bytes(layer(*members, file("manifest.json", json.dumps(listing).encode())))
    return f"docker-archive:{path}"
