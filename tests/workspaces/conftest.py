import asyncio
import logging
import os

import pytest
from fakes.daemon import make_database

from keyvm.runtimes.abilities import PROFILES


@pytest.fixture
def fake_database(tmp_path, monkeypatch):
    """Prepares the process for daemons on the fake runtime, and returns an empty home's database."""
    monkeypatch.setitem(PROFILES, "fake", PROFILES["gvisor"])
    monkeypatch.setenv("KEYVM_CACHE", str(tmp_path / "cache"))
    # The faults are simulated above the disk, so waiting for it would show nothing.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(logging.getLogger("keyvm"), "level", logging.CRITICAL)
    asyncio.run(make_database(database := tmp_path / "keyvm.db"))
    return database
