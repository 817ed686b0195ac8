"""What a stage's instructions mean: the steps that make its files, and how its commands start."""

import posixpath
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from e2b_dockerfile_utils import DockerfileInstruction, chomp_heredoc_content

from keyvm.features.builds.plan import Step
from keyvm.models.dockerfiles import Dockerfile, Stage, flags_of, refuse_line
from keyvm.runtimes.images.oci.limits import MAX_ENV_BYTES

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_USUAL_SHELL = ["/bin/sh", "-c"]
_NAME_CHARACTERS = 60
_RUN_AS_PROGRAM = 'program=$(mktemp) && printf %s "$1" >"$program" && chmod +x "$program" && exec "$program"'


@dataclass(frozen=True)
class Copy:
    """A COPY or an ADD, whose files have yet to be found."""

    name: str
    instruction: DockerfileInstruction
    # Without a stage, the files are the context's.
    stage: Stage | None
    patterns: list[str]
    # These are the names and texts of the files that the instruction itself holds.
    heredocs: list[tuple[str, str]]
    target: str
    owner: str | None
    mode: int | None


@dataclass
class StagePlan:
    user: str | None
    cwd: str
    env: dict[str, str]
    steps: list[Step | Copy] = field(default_factory=list)


def _content(heredoc: Any) -> str:
    return str(chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content)


def _argv(instruction: DockerfileInstruction, shell: list[str]) -> list[str]:
    if instruction.json:
        return list(instruction.args)
    script = " ".join(instruction.args)
    if len(instruction.heredocs) == 1 and re.fullmatch(r"<<\S+", script.strip()):
        script = _content(instruction.heredocs[0])
        return [*_USUAL_SHELL, _RUN_AS_PROGRAM, "sh", script] if script.startswith("#!") else [*shell, script]
    return [*shell, script + "".join(f"\n{one.content}{one.name}" for one in instruction.heredocs)]


def service_of(target: Stage) -> list[str]:
    """Return the command line that ENTRYPOINT and CMD make together, which is empty without them."""
    shell = _USUAL_SHELL
    entrypoint: list[str] = []
    command: list[str] = []
    for stage in target.lineage:
        has_own_command = False
        for one in stage.instructions:
            if one.name == "SHELL":
                shell = one.args
            elif one.name == "CMD":
                command = _argv(one, shell)
                has_own_command = True
            elif one.name == "ENTRYPOINT":
                entrypoint = _argv(one, shell)
                command = command if has_own_command else []
    return entrypoint + command


class _Reader:
    def __init__(self, dockerfile: Dockerfile, plan: StagePlan, builds_as: str) -> None:
        self._dockerfile = dockerfile
        self._plan = plan
        self._builds_as = builds_as
        self._shell = _USUAL_SHELL
        self._args: dict[str, str] = {}

    def _expand(self, instruction: DockerfileInstruction, word: str, *, as_text: bool = False) -> str:
        variables = {"PATH": _USUAL_PATH} | self._args | self._plan.env
        return self._dockerfile.expand(instruction, word, variables, as_text=as_text)

    def take(self, stage: Stage, instruction: DockerfileInstruction) -> None:
        plan = self._plan
        words = instruction.args
        user = plan.user or self._builds_as
        name = f"Line {instruction.start_line}: {' '.join(instruction.original.split())[:_NAME_CHARACTERS]}"
        match instruction.name:
            case "ARG":
                self._declare(instruction)
            case "ENV":
                pairs = zip(words[::3], words[1::3], strict=True)
                plan.env |= {
                    self._expand(instruction, key): self._expand(instruction, value) for key, value in pairs
                }
            case "USER":
                plan.user = self._expand(instruction, words[0].strip())
            case "SHELL":
                self._shell = words
            case "WORKDIR":
                plan.cwd = self._path(self._expand(instruction, words[0].strip()))
                owner = user if ":" in user or user.isdecimal() else f"{user}:"
                folder, owner = map(shlex.quote, (plan.cwd, owner))
                script = f"[ -d {folder} ] || {{ mkdir -p {folder} && chown {owner} {folder}; }}"
                plan.steps.append(Step(name, argv=(*_USUAL_SHELL, script), cwd="/"))
            case "RUN":
                argv = tuple(_argv(instruction, self._shell))
                plan.steps.append(Step(name, argv=argv, user=user, cwd=plan.cwd, env=self._args | plan.env))
            case "COPY" | "ADD":
                plan.steps.append(self._copy(name, stage, instruction))
        variables = (self._args | plan.env).items()
        if sum(len(key) + len(value) for key, value in variables) > MAX_ENV_BYTES:
            raise refuse_line(instruction, f"the variables have more than {MAX_ENV_BYTES:,} bytes")
        if any(not key or "=" in key or "\0" in key + value for key, value in variables):
            raise refuse_line(instruction, "a variable's name is empty or has `=`")

    def _declare(self, instruction: DockerfileInstruction) -> None:
        dockerfile = self._dockerfile
        for name, has_default, default in (word.partition("=") for word in instruction.args):
            if name in dockerfile.given:
                self._args[name] = dockerfile.given[name]
            elif has_default:
                self._args[name] = self._expand(instruction, default)
            elif name in dockerfile.global_args:
                self._args[name] = dockerfile.global_args[name]

    def _path(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join(self._plan.cwd, path)).lstrip("/")

    def _copy(self, name: str, stage: Stage, instruction: DockerfileInstruction) -> Copy:
        flags = {flag: self._expand(instruction, value) for flag, value in flags_of(instruction).items()}
        if not re.fullmatch("[0-7]{3,4}", flags.get("chmod", "644")):
            raise refuse_line(instruction, "write --chmod in octal digits, such as 755")
        *sources, target = instruction.args
        target = self._expand(instruction, target)
        is_folder = target.endswith("/") or posixpath.basename(target) in (".", "..")
        heredocs = [
            (
                one.name,
                self._expand(instruction, _content(one), as_text=True) if one.expand else _content(one),
            )
            for one in instruction.heredocs
        ]
        return Copy(
            name,
            instruction,
            stage.sources.get(instruction.start_line),
            [self._expand(instruction, word) for word in sources if not (heredocs and word.startswith("<<"))],
            heredocs,
            self._path(target).rstrip("/") + "/" * is_folder or "/",
            flags.get("chown"),
            int(flags["chmod"], 8) if "chmod" in flags else None,
        )


def plan_stage(dockerfile: Dockerfile, stage: Stage, defaults: dict[str, Any], builds_as: str) -> StagePlan:
    """Plan a stage together with those below it, on a base whose commands start with `defaults`."""
    plan = StagePlan(None, defaults["cwd"], dict(defaults["env"]))
    reader = _Reader(dockerfile, plan, builds_as)
    for part in stage.lineage:
        for instruction in part.instructions:
            reader.take(part, instruction)
    return plan
