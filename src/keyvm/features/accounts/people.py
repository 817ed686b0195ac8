"""People, and their passwords."""

import asyncio
import dataclasses
import functools
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import argon2

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.models.teams import Person
from keyvm.store.database import Store
from keyvm.store.team_records import PersonRecord

# A stranger soon runs out of guesses, and needs many addresses to keep the account's owner out.
_GUESSES_OF_A_PAIR = Rate(5, 900)
_GUESSES_OF_AN_ADDRESS = Rate(30, 900)
_GUESSES_AT_AN_ACCOUNT = Rate(50, 3600)
_hasher = argon2.PasswordHasher()


def person_view(person: PersonRecord) -> Person:
    view = Person.model_validate(person, from_attributes=True)
    view.sign_in = "oidc" if person.identity else "password" if person.password_hash else "link"
    return view


def _as_typed(password: str) -> str:
    """Normalize the password, because keyboards differ in how they compose an accent."""
    return unicodedata.normalize("NFKC", password)


@functools.cache
def _decoy() -> str:
    return _hasher.hash("")


def _matches(stored: str | None, password: str) -> bool:
    """Check the password, taking just as long for an account that does not exist."""
    try:
        return _hasher.verify(stored or _decoy(), _as_typed(password)) and stored is not None
    except argon2.exceptions.VerificationError:
        return False


class People:
    def __init__(self, store: Store, throttle: Throttle) -> None:
        self._store = store
        self._throttle = throttle
        self.by_id: dict[str, PersonRecord] = {}
        self.by_email: dict[str, PersonRecord] = {}
        # Passwords are hashed one at a time, since each hash takes 64 MiB.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="passwords")

    async def load(self) -> None:
        for person in await self._store.find(PersonRecord):
            self.keep(person)

    def keep(self, person: PersonRecord) -> None:
        if known := self.by_id.get(person.id):
            self.by_email.pop(known.email, None)
        self.by_id[person.id] = self.by_email[person.email] = person

    async def hash(self, password: str) -> str:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, _hasher.hash, _as_typed(password)
        )

    async def verify(self, email: str, password: str, address: str) -> PersonRecord | None:
        """Return the person if the password is right. Count first, so parallel guesses gain nothing."""
        buckets = (
            ((email, address), _GUESSES_OF_A_PAIR),
            (address, _GUESSES_OF_AN_ADDRESS),
            (email, _GUESSES_AT_AN_ACCOUNT),
        )
        self._throttle.admit("wrong passwords", *buckets)
        person = self.by_email.get(email)
        loop = asyncio.get_running_loop()
        stored = person.password_hash if person else None
        if (
            not await loop.run_in_executor(self._thread, _matches, stored, password)
            or self.by_email.get(email) is not person
        ):
            return None
        for name, rate in buckets:
            self._throttle.take(name, rate, -1)
        return person

    async def with_password(self, person: PersonRecord, password: str) -> PersonRecord:
        """Return the person with this password, to be stored and then kept."""
        if person.identity:
            hint = "Change it with your OpenID provider."
            raise KeyvmError(
                "conflict", "This account has no password here.", reason="oidc_account", hint=hint
            )
        return dataclasses.replace(person, password_hash=await self.hash(password))
