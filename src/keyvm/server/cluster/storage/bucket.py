"""The S3 bucket. Calls block."""

import asyncio
import contextlib
import hashlib
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.runtimes.host.files import fsync, use
from keyvm.store.blobs import Blobs

TRANSFERS = 4


def _storage_error(message: str, reason: str, hint: str, retryable: bool) -> KeyvmError:
    return KeyvmError(
        "workspace_storage_unavailable", message, reason=reason, hint=hint, retryable=retryable, status=503
    )


def damaged(key: str) -> KeyvmError:
    message = f"The object {key} in the bucket is missing or damaged. Nothing was restored from it."
    return _storage_error(message, "object_damaged", "Put back an earlier version of the object.", False)


@contextlib.contextmanager
def _reaching(key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise damaged(key) from None
    except BaseError as error:
        message = f"The bucket failed: {str(error).partition(chr(10))[0][:300]}"
        raise _storage_error(message, "bucket_unavailable", "Check S3, then try again.", True) from None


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
        with _reaching(key):
            self._store.put(key, content, use_multipart=None if isinstance(content, Path) else False)
        metrics.BUCKET.labels("up").inc(content.stat().st_size if isinstance(content, Path) else len(content))

    def stream(self, key: str) -> Iterator[bytes]:
        with _reaching(key):
            for part in self._store.get(key):
                metrics.BUCKET.labels("down").inc(len(part))
                yield bytes(part)

    def get(self, key: str) -> bytes:
        return b"".join(self.stream(key))

    def has(self, key: str) -> bool:
        with _reaching(key), contextlib.suppress(FileNotFoundError):
            return bool(self._store.head(key))
        return False

    def keys(self, folder: str) -> list[str]:
        with _reaching(folder):
            return [one["path"] for one in self._store.list(folder).collect()]

    def delete(self, keys: list[str]) -> None:
        if keys:
            with _reaching(keys[0]):
                self._store.delete(keys)


class BucketBlobs(Blobs):
    """Blobs that live in the bucket, with the local folder as their cache."""

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        super().__init__(folder)
        self._bucket = bucket

    def keep(self, files: Mapping[str, Path]) -> None:
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self._bucket.put, (f"blobs/{name}" for name in files), files.values()))

    def use(self, name: str) -> bool:
        return use(self.place(name)) or self._bucket.has(f"blobs/{name}")

    async def fetch(self, name: str) -> Path:
        return await asyncio.to_thread(self.path, name)

    def path(self, name: str) -> Path:
        if not use(place := self.place(name)):
            for folder in (self.drafts, place.parent):
                folder.mkdir(parents=True, exist_ok=True)
            draft = self.drafts / uuid.uuid4().hex
            digest = hashlib.sha256()
            try:
                with draft.open("xb") as file:
                    for part in self._bucket.stream(f"blobs/{name}"):
                        file.write(part)
                        digest.update(part)
                if digest.hexdigest() != name:
                    raise damaged(f"blobs/{name}")
                fsync(draft)
                draft.replace(place)
            finally:
                draft.unlink(missing_ok=True)
        return place
