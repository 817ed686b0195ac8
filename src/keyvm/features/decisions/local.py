"""A zero-shot model in a process of its own, so that the daemon stays small and is never kept busy."""

import asyncio
import contextlib
import importlib.util
import json
import logging
import sys

from keyvm.features.decisions.model import Scores, unavailable
from keyvm.models.decisions import DecisionRequest

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
_LOAD_WAIT_SECONDS = 30
_log = logging.getLogger(__name__)


class LocalModel:
    def __init__(self, name: str) -> None:
        self._name = name
        self._process: asyncio.subprocess.Process | None = None
        self._loading: asyncio.Task[str | None] | None = None
        self._one_at_a_time = asyncio.Lock()
        # This counts the answers that the process owes. All but the last are for callers who have left.
        self._owed = 0

    async def _load(self) -> str | None:
        """Start the model's process. Return what went wrong, or None once the model has loaded."""
        self._owed = 0
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "keyvm.features.decisions.zero_shot", self._name),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.DEVNULL,
        )
        assert self._process.stdout
        problem: str | None = json.loads(await self._process.stdout.readline() or '"its process ended"')
        if problem:
            _log.warning("the model did not load: %s", problem, extra={"fields": {"model": self._name}})
            await self._process.wait()
        return problem

    async def _loaded(self) -> asyncio.subprocess.Process:
        if not await asyncio.to_thread(all, map(importlib.util.find_spec, ("torch", "transformers"))):
            raise unavailable(
                "The local model is not installed.", "The operator runs `pip install 'keyvm[decide]'`.", 60
            )
        if not self._loading or (
            self._loading.done() and not (self._process and self._process.returncode is None)
        ):
            self._loading = asyncio.create_task(self._load())
        if not (await asyncio.wait([loading := self._loading], timeout=_LOAD_WAIT_SECONDS))[0]:
            raise unavailable("The model is still being fetched or loaded.")
        if loading.result():
            raise unavailable(
                "The model did not load.", "The operator finds the reason in the daemon's log.", 60
            )
        assert self._process
        return self._process

    async def score(self, request: DecisionRequest) -> Scores:
        process = await self._loaded()
        assert process.stdin
        assert process.stdout
        async with self._one_at_a_time:
            process.stdin.write(request.model_dump_json().encode() + b"\n")
            self._owed += 1
            while self._owed:
                if not (line := await process.stdout.readline()):
                    await process.wait()
                    raise unavailable("The model's process ended. The host may be short of memory.")
                self._owed -= 1
        return Scores.model_validate_json(line)

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
