"""Loading the runtimes of one home, and choosing the one that new workspaces get."""

import asyncio
import importlib.util
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home, cache_folder
from keyvm.common.settings import DaemonSettings
from keyvm.runtimes.abilities import PROFILES, Ability
from keyvm.runtimes.contract import Accelerator, MachineError, Runtime
from keyvm.runtimes.images.store import ImageStore, Report

_SLOW = "Emulated programs run 10 to 30 times slower than on the host."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    runtime: Runtime
    accelerator: Accelerator

    @property
    def is_emulated(self) -> bool:
        return self.accelerator.name == "tcg"


class Runtimes:
    def __init__(self, settings: DaemonSettings, home: Home, store: ImageStore | None = None) -> None:
        self._settings = settings
        self._home = home
        self._store = store or ImageStore(home.images, cache_folder())
        self.images_folder = self._store.folder
        self.downloads = self._store.downloads
        self._loaded: dict[str, Runtime] = {}
        self._choosing = asyncio.Lock()
        self.wanted = settings.runtime
        # Choosing needs the tools image, so this is None until a workspace needs a runtime.
        self.choice: Choice | None = None

    def named(self, name: str) -> Runtime:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    @property
    def likely(self) -> str:
        """Return the name of the chosen runtime or, before the choice, of one that can do as much."""
        if self.choice:
            return self.choice.runtime.name
        return self.wanted if self.wanted != "auto" else "qemu" if sys.platform == "linux" else "microsandbox"

    def lacking_abilities(self) -> list[str]:
        return sorted(set(get_args(Ability)) - PROFILES[self.likely].abilities)

    def able_to_remove(self, folder: Path) -> Runtime:
        """Return a runtime that can delete a machine's folder for which there is no record."""
        is_gvisors = (folder / "disk").is_dir() or folder.parent.name == "unpacked"
        return self.named("gvisor" if is_gvisors else self.likely)

    def _load(self, name: str) -> Runtime:
        if name == "microsandbox":
            if not importlib.util.find_spec("microsandbox"):
                hint = "Install keyvm[microsandbox]. An Intel Mac cannot, so set KEYVM_API_URL to a server."
                raise _unavailable("The microsandbox package is not installed.", hint)
            from keyvm.runtimes.microsandbox.runtime import MicrosandboxRuntime

            return MicrosandboxRuntime(self._store, self._home.microsandbox)
        if sys.platform == "linux":
            from keyvm.runtimes.gvisor.runtime import GvisorRuntime
            from keyvm.runtimes.qemu.runtime import QemuRuntime

            if name == "gvisor":
                return GvisorRuntime(self._store, self._home)
            settings = self._settings
            spares = self._home.template_memory
            return QemuRuntime(
                self._store, cache_folder(), spares, settings.accelerator, settings.warm_pool or 0
            )
        raise _unavailable(f"The {name} runtime needs Linux.", "Unset KEYVM_RUNTIME.")

    async def choose(self, report: Report) -> Choice:
        """Choose the runtime once. Raises MachineError if the one that the operator named cannot run here."""
        async with self._choosing:
            if not self.choice:
                choice = await self._choose(report)
                if choice.is_emulated:
                    choice = _explained(choice, after=_SLOW)
                    _log.warning("%s", choice.accelerator.reason)
                self.choice = choice
            return self.choice

    async def _try(self, name: str, report: Report) -> Choice:
        return Choice(self.named(name), await self.named(name).probe(report))

    async def _choose(self, report: Report) -> Choice:
        if self.wanted != "auto":
            return await self._try(self.wanted, report)
        if sys.platform == "linux":
            qemu = await self._try("qemu", report)
            if not qemu.is_emulated or self._settings.accelerator != "auto":
                return qemu
            try:
                return _explained(await self._try("gvisor", report), before=qemu.accelerator.reason)
            except MachineError as error:
                return _explained(qemu, after=str(error))
            except KeyvmError as error:
                if error.reason != "runtime_not_available":
                    raise
                return _explained(qemu, after=error.message)
        else:
            return await self._try("microsandbox", report)

    async def close(self) -> None:
        # Only gvisor can remove unpacked bases, and this daemon may not have loaded it yet.
        if any(self.images_folder.glob("unpacked/*/")):
            self.named("gvisor")
        for runtime in self._loaded.values():
            await runtime.close()


def _unavailable(message: str, hint: str) -> KeyvmError:
    return KeyvmError("dependency_unavailable", message, reason="runtime_not_available", hint=hint)


def _explained(choice: Choice, before: str = "", after: str = "") -> Choice:
    reason = f"{before} {choice.accelerator.reason} {after}".strip()
    return Choice(choice.runtime, Accelerator(choice.accelerator.name, reason))
