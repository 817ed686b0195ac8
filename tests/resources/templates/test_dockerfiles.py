"""Templates from Dockerfiles, and checks that build nothing."""

import io
import json
import os
import tarfile

import pytest
from client.support import eventually, examples, keyvm, refused, sh
from resources.templates.recipes import states

from keyvm import KeyvmError

STAGES = r"""# syntax=docker/dockerfile:1
ARG BASE=minimal
FROM $BASE AS builder
ARG GREETING=unset
WORKDIR /build
COPY src/ *.cfg ./
RUN <<EOF
echo "$GREETING" >greeting && chown daemon greeting
ln greeting twin
EOF

from ${BASE} as unused
EXPOSE 80

FROM minimal
ENV APP=/opt/app \
    PATH="/opt/app/bin:$PATH"
env OLD_STYLE two  words
SHELL ["bash", "-o", "pipefail", "-c"]
COPY --from=builder /build $APP/
COPY --chmod=755 <<EOF $APP/bin/hello
#!/bin/sh
echo $APP \$USER
EOF
COPY --chown=user:user ["with space.txt", "/srv"]
ADD bundle.tar.gz /srv/unpacked
RUN ! (false | true) && useradd -m app
USER app
WORKDIR /home/app/work
ENTRYPOINT ["sh", "-c"]
CMD ["hello >served; exec sleep 999"]
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())


def test_a_dockerfile_with_stages_builds_and_is_cached(client, tmp_path, name, key):
    files = {
        "src/main.py": "1",
        "src/debug.log": "",
        "src/keep.log": "",
        "a.cfg": "",
        "with space.txt": "spaced",
    }
    ignored = "# logs\r\n**/*.log\r\n!src/keep.log\r\n"
    write(tmp_path, files | {"Dockerfile": "\ufeff" + STAGES.replace("\n", "\r\n"), ".dockerignore": ignored})
    # Nothing copies this, so it is no obstacle.
    (tmp_path / "python").symlink_to("/usr/bin/python3")
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as bundle:
        bundle.addfile(tarfile.TarInfo("inner/file"), io.BytesIO())

    def build():
        queued = client.templates.build(
            name, tmp_path / "Dockerfile", publish=True, build_args={"GREETING": "hi"}
        )
        return client.templates.wait(queued.id)

    assert set(states(build())) == {"built"}
    workspace = client.open(key, template=name)
    assert sh(workspace, "whoami; pwd; stat -c %U .").split() == ["app", "/home/app/work", "app"]
    assert sh(workspace, "ls $APP").split() == ["a.cfg", "bin", "greeting", "keep.log", "main.py", "twin"]
    assert (
        sh(workspace, 'cat $APP/twin; stat -c "%U %h" $APP/greeting; echo "$OLD_STYLE|$GREETING"')
        == "hi\ndaemon 2\ntwo  words|"
    )
    assert sh(workspace, "stat -c %U '/srv/with space.txt'; ls /srv/unpacked/inner") == "user\nfile"
    assert eventually(lambda: workspace.commands.run("cat served").stdout) == "/opt/app app\n"
    assert workspace.commands.run("test -e /build").exit_code == 1
    workspace.files.write("mine", "")
    assert sh(workspace, "stat -c %U ~/mine") == "app"

    os.utime(tmp_path / "src/main.py", (1, 1))
    write(tmp_path, {"src/debug.log": "more"})
    assert set(states(build())) == {"cached"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "FROM minimal\nEXPOSE 80\n\nLABEL a=b\nRUN true",
            ["Dockerfile:2: EXPOSE is not", "Dockerfile:4: LABEL is not"],
        ),
        ("FROM minimal\nRUN --mount=type=cache,target=/c \\\n true", [":2: RUN --mount is not"]),
        ("FROM minimal\nADD https://example.com/a /a", [":2: ADD of a URL"]),
        ("FROM minimal\nRUNN true", [":2: ", "RUNN"]),
        ("FROM --platform=linux/s390x minimal", [":1: only the platform"]),
        ("FROM scratch\nCOPY . /", [":1: a workspace needs a base"]),
        ("RUN true", [":1: RUN stands before"]),
        ("# nothing", ["no "]),
        ("FROM minimal\nRUN <<EOF\ntrue", ["heredoc"]),
        ("FROM minimal\nENV A=${B", [":2: "]),
        ("FROM minimal AS a\nCOPY --from=a /x /y", ["needs its own result"]),
        ("FROM minimal@7", [":1: minimal has no version 7"]),
        ("FROM minimal\nCOPY missing.txt /", [":2: the context has no missing.txt"]),
        ("FROM minimal\nENV A=aaaaaaaa\n" + "ENV A=$A$A$A$A\n" * 40, ["variables have more than"]),
    ],
)
def test_what_is_not_supported_is_refused_by_line(client, tmp_path, text, said):
    write(tmp_path, {"Dockerfile": text})
    with pytest.raises(KeyvmError) as caught:
        client.templates.check(tmp_path / "Dockerfile")
    assert all(part in caught.value.message for part in said), caught.value.message
    assert caught.value.hint


def test_the_manuals_dockerfile_is_checked_without_a_build(daemon, client, tmp_path):
    write(tmp_path, {"Dockerfile": examples("dockerfiles.md", "dockerfile")[0], "site/index.html": ""})
    earlier = client.templates.builds(limit=1)
    printed = keyvm(daemon, "template", "check", "Dockerfile", cwd=tmp_path).stdout.decode().splitlines()
    assert (printed[0][:9], printed[-1]) == ("Line 2: R", "Dockerfile is valid")
    assert client.templates.builds(limit=1) == earlier
    assert (
        b"no ARG TYPO"
        in keyvm(daemon, "template", "check", "Dockerfile", "--build-arg=TYPO=1", cwd=tmp_path, code=1).stderr
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "base: minimal\nbuild:\n  steps:\n    - make all",
            "t.yaml:4: build.steps[0]: it must be a mapping, and is text",
        ),
        ("base: minimal\nbuild:\n  steps: make", "it must be a list, and is text"),
        (
            "base: minimal\nsettings:\n  env:\n    MY-NAME: 1",
            "it must have only letters, digits and underscores",
        ),
        ("base: minimal\nbuild:\n\u00a0\u00a0steps: []", "t.yaml:3: it has a no-break space (U+00A0)"),
        ("base:\u00a0minimal", "t.yaml:1: it has a no-break space"),
        ("base: minimal\nbuild:\n  packages:\n    pip: [requirements.txt]", "requirements.txt: No such file"),
    ],
)
def test_a_recipes_fault_is_said_in_its_authors_words(client, tmp_path, text, said):
    write(tmp_path, {"t.yaml": text})
    with pytest.raises(KeyvmError) as caught:
        client.templates.check(tmp_path / "t.yaml")
    assert said in caught.value.message


def test_numbers_are_taken_as_they_are_written_and_requirements_lie_beside(client, tmp_path, name):
    recipe = {"base": "minimal", "build": {"packages": {"pip": {"requirements": ["requirements.txt"]}}}}
    write(
        tmp_path,
        {
            "t.json": json.dumps(recipe)[:-1] + ', "settings": {"env": {"RATIO": 1.50}}}',
            "requirements.txt": "six",
        },
    )
    assert client.templates.check(tmp_path / "t.json").steps[-1] == "pip requirements"
    assert client.templates.check({"base": "minimal", "settings": {"env": {"RATIO": 1.5}}}).steps == []
    queued = client.templates.build(name, tmp_path / "t.json")
    client.templates.cancel(queued.id)
    with refused("canceled"):
        client.templates.wait(queued.id)
    (placed,) = queued.recipe["build"]["files"]
    assert queued.recipe["build"]["packages"]["pip"]["requirements"] == [placed["to"]]
    assert queued.recipe["settings"]["env"] == {"RATIO": "1.50"}
