"""Running a template's start commands and services in a guest, for a workspace or for a snapshot."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import cast

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import Session
from keyvm.models.recipes import Command, Service, Settings
from keyvm.protocol import methods
from keyvm.protocol.messages import AnyRequest, Message

Call = Callable[[AnyRequest], Awaitable[Message]]
TAIL_BYTES = 4000
_WAIT_MS = 20_000
_BETWEEN_LOOKS_SECONDS = (0.02, 0.05, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.25)


class _Answer(BaseModel):
    session: Session
    listens: bool = False


class _Started(BaseModel):
    was_running: bool


class StepError(KeyvmError):
    """A command of a template failed. `details` names it, and has its `exit_code` and `output_tail`."""

    def __init__(
        self, what: str, session: Session, output: bytes, awaited: str | None = None, **named: str
    ) -> None:
        if awaited:
            reason = "not_ready"
            ending = f"did not become ready in time: {awaited}"
        elif session.state != "exited":
            reason = "exec_failed_to_start"
            ending = f"could not run ({session.error})"
        elif session.timed_out:
            reason = "timed_out"
            ending = "reached its time limit"
        elif session.out_of_memory:
            reason = "out_of_memory"
            ending = "ran out of memory"
        else:
            reason = "exited"
            ending = f"ended with exit code {session.exit_code}"
        details = named | {
            "exit_code": session.exit_code,
            "output_tail": output[-TAIL_BYTES:].decode(errors="replace"),
        }
        hint = "See the end of its output, and correct it."
        super().__init__("conflict", f"{what} {ending}.", reason=reason, hint=hint, details=details)


def argv_of(script: str) -> list[str]:
    return ["bash", "-lc", f"set -e; {script}"]


def _launch(session_id: str, command: Command, script: str, env: Mapping[str, str]) -> methods.Command:
    given = cast(methods.Command, command.model_dump(include={"user", "cwd"}, exclude_none=True))
    return {**given, "argv": argv_of(script), "env": dict(env), "session_id": session_id}


async def run(
    call: Call, session_id: str, command: Command, script: str, env: Mapping[str, str], seconds: float
) -> tuple[Session, bytes]:
    """Run a script to its end. If its session id has run already, return that result."""
    fields: methods.Run = {
        **_launch(session_id, command, script, env),
        "timeout_ms": round(seconds * 1000),
        "wait_ms": _WAIT_MS,
        "max_output_bytes": TAIL_BYTES,
    }
    while True:
        answer = await call(methods.EXEC_RUN(fields))
        if not (session := _Answer.model_validate(answer.fields).session).active:
            return session, answer.data


async def start(call: Call, name: str, service: Service, env: Mapping[str, str]) -> bool:
    """Start a service, and tell whether it was running already."""
    answer = await call(methods.SERVICES_START(_launch(f"service-{name}", service, service.run, env)))
    return _Started.model_validate(answer.fields).was_running


async def wait_until_ready(call: Call, name: str, service: Service, env: Mapping[str, str]) -> None:
    """Wait until a service is ready. Raise StepError if it ends or takes too long."""
    ready = service.ready
    give_up_at = time.monotonic() + (ready.timeout_seconds if ready else 0)
    look = methods.SERVICES_LOOK({"session_id": f"service-{name}", "port": ready.port if ready else None})
    for pause in itertools.chain(_BETWEEN_LOOKS_SECONDS, itertools.repeat(_BETWEEN_LOOKS_SECONDS[-1])):
        answer = await call(look)
        seen = _Answer.model_validate(answer.fields)
        left = give_up_at - time.monotonic()
        if not seen.session.active:
            raise StepError(f"The service {name}", seen.session, answer.data, service=name)
        if not ready or seen.listens:
            return
        if left <= 0:
            awaited = (
                f"nothing listened on port {ready.port}" if ready.port else "its `ready.command` still failed"
            )
            awaited += f" after {ready.timeout_seconds} s"
            raise StepError(f"The service {name}", seen.session, answer.data, awaited, service=name)
        if ready.command:
            probe, _ = await run(call, uuid.uuid4().hex, service, ready.command, env, left + 1)
            if probe.exit_code == 0:
                return
        await asyncio.sleep(pause)


def captured(settings: Settings) -> dict[str, Service]:
    """Return the services that a snapshot can hold, since no input can affect their initialization."""
    return {
        name: service
        for name, service in settings.services.items()
        if service.initialized_cpu
        and all(
            one.kind == "text" and input_name in service.initialized_cpu.fresh_env_names
            for input_name, one in settings.inputs.items()
        )
    }
