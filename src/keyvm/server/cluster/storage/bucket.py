"""The S3 bucket. Calls block."""

import asyncio
import contextlib
import hashlib
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.runtimes.host.files import fsync, use
from keyvm.store.blobs import Blobs

T = TypeVar("T")
TRANSFERS = 4
# A sweep moves what looks unused below this prefix.
TRASH = "trash/"
_MAX_COPY_BYTES = 5 << 30
_BUSY = "bucket_busy"
_BUSY_PAUSES = (0.5, 1, 2, 4, 8, 16)


def _storage_error(message: str, reason: str, hint: str, retryable: bool) -> KeyvmError:
    return KeyvmError(
        "workspace_storage_unavailable", message, reason=reason, hint=hint, retryable=retryable, status=503
    )


def damaged(key: str) -> KeyvmError:
    message = f"The object {key} in the bucket is missing or damaged. Nothing was restored from it."
    return _storage_error(message, "object_damaged", "Put back an earlier version of the object.", False)


def _explain(key: str, error: Exception) -> KeyvmError:
    """Word a failure by S3's own code, which obstore gives only inside its text."""
    text = str(error)
    code = "".join(re.findall(r"<Code>(\w{1,64})</Code>", text)[:1])
    if code == "NoSuchBucket":
        return _storage_error("S3 has no such bucket.", "bucket_not_found", "Check KEYVM_S3_URL.", False)
    if isinstance(error, FileNotFoundError):
        return damaged(key)
    if isinstance(error, PermissionDeniedError | UnauthenticatedError) or "403 Forbidden" in text:
        hint = "Check the AWS_ credentials, the bucket's policy and this host's clock."
        return _storage_error(f"S3 denies access ({code or 'no code'}).", "bucket_denied", hint, False)
    if code == "SlowDown" or "429 Too Many Requests" in text or "503 Service Unavailable" in text:
        return _storage_error(f"S3 is overloaded ({code or 'no code'}).", _BUSY, "Try again later.", True)
    message = f"The bucket failed{f' with {code}' if code else ''}: {text.partition(chr(10))[0][:300]}"
    return _storage_error(message, "bucket_unavailable", "Check S3, then try again.", True)


@contextlib.contextmanager
def _reaching(key: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, BaseError) as error:
        raise _explain(key, error) from None


def _patiently(key: str, request: Callable[[], T]) -> T:
    """Repeat a request while S3 asks for a slower rate. obstore would be as patient with a dead server."""
    for seconds in _BUSY_PAUSES:
        try:
            with _reaching(key):
                return request()
        except KeyvmError as error:
            if error.reason != _BUSY:
                raise
        time.sleep(seconds * random.uniform(0.5, 1))
    with _reaching(key):
        return request()


class Bucket:
    def __init__(self, url: str) -> None:
        """The endpoint and the credentials are in the usual AWS_ variables."""
        backoff = timedelta(milliseconds=100)
        try:
            self._store = S3Store.from_url(
                f"{url.rstrip('/')}/v1",
                # Plain HTTP is used only if the endpoint's URL asks for it.
                client_options={
                    "allow_http": True,
                    "connect_timeout": timedelta(seconds=3),
                    "timeout": timedelta(minutes=5),
                },
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=10),
                    "backoff": {"init_backoff": backoff, "max_backoff": backoff * 10, "base": 2},
                },
            )
        except BaseError as error:
            raise invalid_setting(f"KEYVM_S3_URL: {str(error).partition(chr(10))[0]}") from None

    def put(self, key: str, content: bytes | Path) -> None:
        in_parts = None if isinstance(content, Path) else False
        _patiently(key, lambda: self._store.put(key, content, use_multipart=in_parts))
        metrics.BUCKET.labels("up").inc(content.stat().st_size if isinstance(content, Path) else len(content))

    def stream(self, key: str) -> Iterator[bytes]:
        with _reaching(key):
            for part in _patiently(key, lambda: self._store.get(key)):
                metrics.BUCKET.labels("down").inc(len(part))
                yield bytes(part)

    def get(self, key: str) -> bytes:
        return b"".join(self.stream(key))

    def has(self, key: str) -> bool:
        def look() -> bool:
            with contextlib.suppress(FileNotFoundError):
                return bool(self._store.head(key))
            return False

        return _patiently(key, look)

    def keys(self, folder: str) -> list[str]:
        return [one["path"] for one in _patiently(folder, lambda: self._store.list(folder).collect())]

    def times(self, folder: str) -> dict[str, datetime]:
        """Return when each object in a folder was written."""
        listed = _patiently(folder, lambda: self._store.list(folder).collect())
        return {one["path"]: one["last_modified"] for one in listed}

    def move(self, key: str, target: str) -> None:
        if _patiently(key, lambda: self._store.head(key))["size"] < _MAX_COPY_BYTES:
            _patiently(key, lambda: self._store.copy(key, target))
        else:
            _patiently(key, lambda: self._store.put(target, self.stream(key)))
        self.delete([key])

    def read_even_from_trash(self, key: str, read: Callable[[str], T]) -> T:
        """Read an object that a sweep may be moving to the trash, or back from it."""
        for place in (key, TRASH + key):
            try:
                return read(place)
            except KeyvmError as error:
                if error.reason != "object_damaged":
                    raise
        return read(key)

    def delete(self, keys: list[str]) -> None:
        if keys:
            _patiently(keys[0], lambda: self._store.delete(keys))


class BucketBlobs(Blobs):
    """Blobs that live in the bucket, with the local folder as their cache."""

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        super().__init__(folder)
        self._bucket = bucket

    def keep(self, files: Mapping[str, Path]) -> None:
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self._bucket.put, (f"blobs/{name}" for name in files), files.values()))

    def is_kept(self, name: str) -> bool:
        return use(self.place(name)) and self.use(name)

    def use(self, name: str) -> bool:
        """Ask the bucket, since the cache may have a blob that a sweep has taken from there."""
        use(self.place(name))
        return self._bucket.has(f"blobs/{name}")

    async def fetch(self, name: str) -> Path:
        return await asyncio.to_thread(self.path, name)

    def path(self, name: str) -> Path:
        if not use(place := self.place(name)):
            self._bucket.read_even_from_trash(f"blobs/{name}", lambda key: self._download(key, place))
        return place

    def _download(self, key: str, place: Path) -> None:
        for folder in (self.drafts, place.parent):
            folder.mkdir(parents=True, exist_ok=True)
        draft = self.drafts / uuid.uuid4().hex
        digest = hashlib.sha256()
        try:
            with draft.open("xb") as file:
                for part in self._bucket.stream(key):
                    file.write(part)
                    digest.update(part)
            if digest.hexdigest() != place.name:
                raise damaged(key)
            fsync(draft)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)
