"""A Dockerfile as its stages, with everything refused that keyvm would otherwise have to ignore."""

import fnmatch
import platform
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, ShellLex, parse_dockerfile_ast

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import DockerfileSource

_COPY_FLAGS = ("chown", "chmod", "link")
_FLAGS = {
    **dict.fromkeys(("RUN", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    "FROM": ("platform",),
    "COPY": ("from", *_COPY_FLAGS),
    "ADD": _COPY_FLAGS,
}
_INSTEAD = {
    "EXPOSE": "expose a workspace's port with `keyvm ws expose`",
    "VOLUME": "all of a workspace's files last, and `keyvm volume` shares them",
    "HEALTHCHECK": "a recipe on this template can give a service `ready`",
    "LABEL": "describe the version with --description",
}
_MAX_INSTRUCTIONS = 500
_NAMED_PROBLEMS = 20
_ARCHITECTURE = "arm64" if platform.machine().lower() in ("aarch64", "arm64") else "amd64"
PLATFORM = f"linux/{_ARCHITECTURE}"
_PREDEFINED = {
    f"{side}{name}": value
    for side in ("TARGET", "BUILD")
    for name, value in (("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", _ARCHITECTURE), ("VARIANT", ""))
}


def refuse_lines(
    problems: list[tuple[int, str]], hint: str, reason: str = "invalid_dockerfile"
) -> KeyvmError:
    named = sorted(problems)[:_NAMED_PROBLEMS]
    message = " ".join(f"Dockerfile:{line}: {problem}." for line, problem in named)
    return KeyvmError(
        "validation_failed", message, reason=reason, hint=hint, details={"lines": [one[0] for one in named]}
    )


def refuse_line(
    instruction: DockerfileInstruction, problem: str, hint: str = "Correct that line."
) -> KeyvmError:
    return refuse_lines([(instruction.start_line, problem)], hint)


def flags_of(instruction: DockerfileInstruction) -> dict[str, str]:
    return {
        name.lower(): value
        for name, _, value in (one.removeprefix("--").partition("=") for one in instruction.flags)
    }


@dataclass(eq=False)
class Stage:
    start: DockerfileInstruction
    # This is an earlier stage, or else the name of a template or an image.
    base: "Stage | str"
    instructions: list[DockerfileInstruction] = field(default_factory=list)
    # This is what each `COPY --from` names, by its line. A template or an image counts as an empty stage.
    sources: dict[int, "Stage"] = field(default_factory=dict)

    @property
    def lineage(self) -> list["Stage"]:
        """Return the stages that this one is built on, the lowest first, and then itself."""
        return [*self.base.lineage, self] if isinstance(self.base, Stage) else [self]

    @property
    def root(self) -> str:
        return str(self.lineage[0].base)


class Dockerfile:
    def __init__(self, source: DockerfileSource) -> None:
        try:
            parsed = parse_dockerfile_ast(source.text.removeprefix("\ufeff").replace("\r\n", "\n"))
        except DockerfileSyntaxError as error:
            raise refuse_lines(
                [(error.line or 1, str(error).partition(": ")[2].rstrip("."))], "Correct it."
            ) from None
        if len(parsed.instructions) > _MAX_INSTRUCTIONS:
            raise refuse_lines([(1, f"it has more than {_MAX_INSTRUCTIONS} instructions")], "Join some.")
        self.escape = parsed.escape_token
        self.given = source.args
        self.global_args = dict(_PREDEFINED)
        self._stages: list[Stage] = []
        self._named: dict[str, Stage] = {}
        for instruction in parsed.instructions:
            instruction.name = instruction.name.upper()
            self._add(instruction)
        target = (
            self._named.get(source.target.lower()) if source.target else next(reversed(self._stages), None)
        )
        if not target:
            problem = f"it has no stage {source.target}" if source.target else "it has no FROM"
            raise refuse_lines([(1, problem)], "Begin a stage with FROM.")
        self.target = target
        # These are the stages that the target needs, each after those that it needs itself.
        self.needed: list[Stage] = []
        self._need(target)
        self._require_supported()
        declared = {
            word.partition("=")[0] for one in parsed.instructions if one.name == "ARG" for word in one.args
        }
        if unused := sorted(self.given.keys() - declared):
            raise refuse_lines(
                [(1, f"it has no ARG {unused[0]}")], "Declare it, or leave that build argument out."
            )

    def expand(
        self,
        instruction: DockerfileInstruction,
        word: str,
        variables: Mapping[str, str],
        *,
        as_text: bool = False,
    ) -> str:
        lexer = ShellLex(self.escape, skip_process_quotes=as_text, env=variables, skip_unset_env=False)
        try:
            return lexer.process_word(word)
        except ValueError as error:
            raise refuse_line(instruction, str(error)[:300]) from None

    def _add(self, instruction: DockerfileInstruction) -> None:
        if instruction.name == "FROM":
            self._begin_stage(instruction)
        elif self._stages:
            self._stages[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            for name, has_default, default in (word.partition("=") for word in instruction.args):
                if name in self.given or has_default:
                    self.global_args[name] = self.given.get(
                        name, self.expand(instruction, default, self.global_args)
                    )
        else:
            raise refuse_line(instruction, f"{instruction.name[:40]} stands before the first FROM")

    def _begin_stage(self, instruction: DockerfileInstruction) -> None:
        words = instruction.args
        if not (len(words) == 1 or (len(words) == 3 and words[1].upper() == "AS")):
            raise refuse_line(instruction, "write it as FROM BASE, or FROM BASE AS NAME")
        base = self.expand(instruction, words[0], self.global_args)
        self._stages.append(Stage(instruction, self._named.get(base.lower(), base)))
        if (
            len(words) == 3
            and self._named.setdefault(words[2].lower(), self._stages[-1]) is not self._stages[-1]
        ):
            raise refuse_line(instruction, f"two stages have the name {words[2][:60]}")

    def _need(self, stage: Stage, waiting: tuple[Stage, ...] = ()) -> None:
        if stage in waiting:
            raise refuse_line(stage.start, "this stage needs its own result")
        if stage in self.needed:
            return
        for part in stage.lineage:
            for one in part.instructions:
                if one.name == "COPY" and (name := flags_of(one).get("from")):
                    name = self.expand(one, name, self.global_args)
                    numbered = {str(number): other for number, other in enumerate(self._stages)}
                    source = (self._named | numbered).get(name.lower()) or self._named.setdefault(
                        name.lower(), Stage(one, name)
                    )
                    part.sources[one.start_line] = source
                    self._need(source, (*waiting, stage))
        self.needed.append(stage)

    @property
    def instructions(self) -> list[DockerfileInstruction]:
        """Return the instructions that a build of the target runs."""
        stages = dict.fromkeys(part for stage in self.needed for part in stage.lineage)
        return [one for stage in stages for one in (stage.start, *stage.instructions)]

    def _require_supported(self) -> None:
        problems = {(one.start_line, problem) for one in self.instructions for problem in self._problems(one)}
        problems |= {
            (stage.lineage[0].start.start_line, "a workspace needs a base with bash, which scratch is not")
            for stage in self.needed
            if stage.root in ("scratch", "")
        }
        if problems:
            hint = "Remove or rewrite those lines. keyvm ignores nothing in a Dockerfile."
            raise refuse_lines(list(problems), hint, "unsupported_instruction")

    def _problems(self, instruction: DockerfileInstruction) -> Iterator[str]:
        name = instruction.name
        if name not in _FLAGS:
            yield f"{name[:40]} is not supported" + (f" ({_INSTEAD[name]})" if name in _INSTEAD else "")
            return
        flags = flags_of(instruction)
        yield from (f"{name} --{flag[:40]} is not supported" for flag in flags if flag not in _FLAGS[name])
        if self.expand(instruction, flags.get("platform", PLATFORM), self.global_args) != PLATFORM:
            yield f"only the platform {PLATFORM} can be built here"
        if len(instruction.args) < {"COPY": 2, "ADD": 2, "CMD": 0, "ENTRYPOINT": 0}.get(name, 1):
            yield f"{name} lacks an argument"
        if name == "SHELL" and not instruction.json:
            yield 'write it as SHELL ["bash", "-c"]'
        if name == "ADD" and any(re.match(r"\w+://|git@", word) for word in instruction.args[:-1]):
            yield "ADD of a URL is not supported (fetch it in a RUN)"

    def context_patterns(self) -> list[tuple[DockerfileInstruction, str]]:
        """Return each pattern that it copies from its context. One with a variable stands for all of it."""
        copies = [
            one for one in self.instructions if one.name in ("COPY", "ADD") and "from" not in flags_of(one)
        ]
        words = [(one, word) for one in copies for word in one.args[:-1] if not word.startswith("<<")]
        return [(one, "" if "$" in word else self.expand(one, word, {})) for one, word in words]


def in_context(pattern: str) -> str:
    return posixpath.normpath(f"/{pattern}").lstrip("/")


def find_in_context(instruction: DockerfileInstruction, pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that match, where an empty one is the context. Only a wildcard may match none."""
    plain = in_context(pattern)
    if not plain or plain in names:
        return [plain]
    if not set(pattern) & set("*?["):
        hint = "Check its name, and that .dockerignore does not leave it out."
        raise refuse_line(instruction, f"the context has no {pattern[:200]}", hint)
    return [name for name in names if matches_pattern(name, plain)]


def matches_pattern(path: str, pattern: str) -> bool:
    """Match as a shell does, where no wildcard stands for a slash."""
    names = path.split("/")
    wanted = pattern.replace("[^", "[!").split("/")
    return path == pattern or (len(names) == len(wanted) and all(map(fnmatch.fnmatchcase, names, wanted)))
