"""The daemon's settings, from KEYVM_* variables."""

from pathlib import Path
from typing import Literal

from pydantic import Field, FilePath, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from keyvm.errors import KeyvmError


class DaemonSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KEYVM_", env_ignore_empty=True)

    runtime: Literal["auto", "qemu", "gvisor", "microsandbox"] = "auto"
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    port: int | None = Field(None, ge=1, le=65535)
    freeze_after_seconds: float = Field(5, gt=0, allow_inf_nan=False)
    hibernate_after_seconds: float = Field(60, gt=0, allow_inf_nan=False)
    compress_after_seconds: float = Field(86_400, gt=0, allow_inf_nan=False)
    warm_pool: int = Field(0, ge=0, le=64)
    disk_reserve_mib: int = Field(2048, ge=0)
    session_idle_seconds: int = Field(600, ge=1, le=86_400)
    host_memory_mib: int | None = Field(None, ge=256)
    capacity_wait_seconds: float = Field(900, gt=0, le=86_400)
    ports_listen: str | None = Field(None, pattern=r"^\S+:[0-9]{1,5}$")
    ports_domain: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")
    ports_certificate: FilePath | None = None
    ports_key: FilePath | None = None
    secrets_key_file: Path | None = None
    log_level: Literal["debug", "info", "warn", "error"] = "info"

    @field_validator("runtime", "accelerator", "log_level", "ports_domain", mode="before")
    @classmethod
    def _any_case(cls, value: str | None) -> str | None:
        return value and value.strip().lower()


def load_daemon_settings() -> DaemonSettings:
    try:
        return DaemonSettings()
    except ValidationError as error:
        problems = "; ".join(
            f"KEYVM_{str(issue['loc'][0]).upper()}: {issue['msg']}" for issue in error.errors()
        )
        raise KeyvmError(
            "validation_failed", f"{problems}.", reason="invalid_setting", hint="Correct or unset it."
        ) from None
