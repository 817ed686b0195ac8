"""What is refused before any machine starts."""

import hashlib
import io
import json
import tarfile

import httpx
import jsonschema
import pytest
import yaml
from client.support import ROOT, examples, refused
from harness import refusal

from keyvm.client.recipe_files import RecipeFile
from keyvm.models import recipes
from keyvm.resources.templates.builtin import RECIPES

CLEAN = """base: minimal
build:
  languages: [go, {id: java, version: 25}]
  packages:
    apt:
      - jq
    pip: [rich]
  files:
    - {from: a, to: /a, mode: 0600}
  steps:
    - name: two
      run: |
        echo a
        echo é
settings:
  env: {PORT: 8000, COUNTRY: no, VERSION: 1.20}
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 15)
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "project/app").mkdir(parents=True)
    (tmp_path / "outside").write_text("private")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def uploads(daemon):
    return {path.name for path in daemon.home.glob("blobs/v1/*/*")}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("base:", "Base:").replace("apt:", "APT:").replace("[go", "[Go").encode(),
        (
            "---\n\n" + CLEAN.replace("      - jq\n", "      -\n      - jq\n\n    npm:\n") + "immutable:\n"
        ).encode(),
    ],
)
def test_a_recipe_means_the_same_however_it_was_saved(tmp_path, content):
    def read(content):
        (tmp_path / "template.YAML").write_bytes(content)
        return recipes.parse(recipes.Recipe, RecipeFile(tmp_path / "template.YAML").document)

    clean = read(CLEAN.encode())
    assert (clean.build.files[0].mode, clean.settings.env) == (
        "0600",
        {"PORT": "8000", "COUNTRY": "no", "VERSION": "1.20"},
    )
    assert read(content).model_dump() == clean.model_dump()


@pytest.mark.parametrize(
    ("text", "reason", "said"),
    [
        (
            "base: minimal\nbuild:\n  step: []",
            "invalid_recipe",
            ":3: build.step: there is no such field. Use one of: lang",
        ),
        (
            "base: minimal\nbuild:\n  steps:\n    - name: a",
            "invalid_recipe",
            ":4: build.steps[0].run: it is missing",
        ),
        ("base: minimal\nbase: other", "invalid_recipe", ":2: base is there twice"),
        ("base: minimal\nbuild:\n\tsteps: []", "invalid_recipe", ":3: it is not valid YAML"),
        ("base: !!python/name:os.system", "invalid_recipe", "not valid YAML"),
        ("", "invalid_recipe", "not a mapping"),
        (BOMB, "recipe_too_large", "aliases expanded"),
        ("[" * 5000, "recipe_too_large", "levels"),
        ("base: ubuntu:24.04", "template_not_found", ":1: base: There is no template"),
        ("base: minimal@7", "version_not_found", "It has: 1"),
        ("base: minimal\nbuild: {languages: [cobol]}", "language_unavailable", "go 1.24"),
        (
            "base: minimal\nbuild: {languages: [java, {id: java, version: 25}]}",
            "language_conflict",
            "languages[1]",
        ),
        ("base: minimal\nbuild: {packages: {apt: [-oDebug=1]}}", "invalid_package", "apt[0]"),
        ("base: minimal\nimmutable: [/opt/a, /opt/a/b]", "invalid_path", "immutable[1]"),
        ("base: minimal\nbuild: {files: [{to: /a}]}", "upload_required", "files[0]"),
        (
            f"base: minimal\nbuild: {{files: [{{to: /a, upload: 'sha256:{'0' * 64}'}}]}}",
            "upload_missing",
            "upload",
        ),
        (
            f"base: minimal\nbuild: {{files: [{{to: /tmp/a, upload: 'sha256:{'0' * 64}'}}]}}",
            "platform_owned_path",
            ".to",
        ),
        (
            "base: minimal\nsettings: {services: {a: {run: x, redy: 1}}}",
            "invalid_settings",
            "Use one of: run, user",
        ),
        (
            "base: minimal\nsettings: {services: {a: {run: x, initialized_cpu: "
            "{compatibility: cpu-service-v1, reset: x, timeout_seconds: 1}}}}",
            "invalid_settings",
            "give a user other than root",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_an_error_names_the_file_the_field_and_the_fix(client, folder, name, text, reason, said):
    (folder / "template.yaml").write_text(text)
    with refused(reason) as caught:
        client.templates.build(name, "template.yaml")
    assert (caught.value.message.startswith("template.yaml"), said in str(caught.value)) == (True, True), (
        caught.value
    )
    assert not client.templates.builds(name)


@pytest.mark.parametrize("source", ["../outside", "link", "app", "large", "missing"])
def test_a_source_that_leaves_or_is_too_large_is_refused_before_any_upload(
    client, daemon, folder, name, source
):
    (folder / "fine").write_text(name)
    (folder / "link").symlink_to("../outside")
    (folder / "app/link").symlink_to("../../outside")
    with (folder / "large").open("wb") as large:
        large.truncate(6 << 30)
    before, files = (
        uploads(daemon),
        [{"from": one, "to": f"/opt/{at}"} for at, one in enumerate(("fine", source))],
    )
    with refused("upload_too_large" if source == "large" else "invalid_path") as caught:
        client.templates.build(name, {"base": "minimal", "build": {"files": files}})
    assert (caught.value.details["field"], uploads(daemon)) == ("recipe.build.files[1].from", before)


@pytest.mark.parametrize(
    "entries",
    [
        [("../a", tarfile.REGTYPE, "")],
        [("/etc/a", tarfile.REGTYPE, "")],
        [("a", tarfile.SYMTYPE, "../x")],
        [("a", tarfile.SYMTYPE, "/etc")],
        [("a", tarfile.SYMTYPE, "."), ("b", tarfile.SYMTYPE, "a/..")],
        [("a", tarfile.SYMTYPE, "."), ("a/b", tarfile.REGTYPE, "")],
        [("a", tarfile.LNKTYPE, "../../etc/shadow")],
        [("a", tarfile.CHRTYPE, "")],
    ],
)
def test_an_archive_whose_entry_leaves_its_root_is_not_kept(daemon, entries):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for path, kind, target in entries:
            header = tarfile.TarInfo(path)
            header.type, header.linkname = kind, target
            archive.addfile(header)
    before, data = uploads(daemon), content.getvalue()
    body = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "kind": "tar"}
    response = daemon.api.put(
        daemon.api.post("/v1/template-uploads", json=body).json()["put"]["url"], content=data
    )
    assert (response.status_code, "<Code>invalid_path</Code>" in response.text, uploads(daemon)) == (
        422,
        True,
        before,
    )


def test_an_upload_must_be_what_was_announced(daemon):
    body = {"sha256": hashlib.sha256(b"right").hexdigest(), "size": 5, "kind": "file"}
    too_large = daemon.api.post("/v1/template-uploads", json=body | {"size": 6 << 30})
    assert refusal(too_large) == (422, "validation_failed", "upload_too_large")
    url = daemon.api.post("/v1/template-uploads", json=body).json()["put"]["url"]
    for target, content, code in (
        (url, b"wrong", "BadDigest"),
        (url, b"right!", "BadDigest"),
        (url + "0", b"right", "AccessDenied"),
    ):
        assert code in httpx.put(target, content=content, trust_env=False).text
    assert daemon.api.post("/v1/template-uploads", json=body).status_code == 201


def test_the_published_schema_is_current_and_fits_the_docs_and_our_own_recipes(daemon):
    schema = httpx.get(f"{daemon.url}/v1/template-recipe.schema.json", trust_env=False).json()
    assert json.loads((ROOT / "docs/template.schema.json").read_text()) == schema, (
        "run `keyvm template schema`"
    )
    for recipe in (*RECIPES.values(), *map(yaml.safe_load, examples("templates.md", "yaml"))):
        jsonschema.validate(recipe, schema)
        recipes.parse(recipes.Recipe, recipe)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"base": "minimal", "build": {"step": []}})
