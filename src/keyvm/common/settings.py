"""The daemon's settings, from KEYVM_* variables."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import Field, FilePath, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from keyvm.common.errors import invalid_setting

S = TypeVar("S", bound=BaseSettings)
_Address = Annotated[str, Field(pattern=r"^\S+:[0-9]{1,5}$")]


class DaemonSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KEYVM_", env_ignore_empty=True)

    runtime: Literal["auto", "qemu", "gvisor", "microsandbox"] = "auto"
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    port: int | None = Field(None, ge=1, le=65535)
    freeze_after_seconds: float = Field(5, gt=0, allow_inf_nan=False)
    hibernate_after_seconds: float = Field(60, gt=0, allow_inf_nan=False)
    compress_after_seconds: float = Field(86_400, gt=0, allow_inf_nan=False)
    # Without a number, a single host keeps one spare for a while after each new workspace.
    warm_pool: int | None = Field(None, ge=0, le=64)
    disk_reserve_mib: int = Field(2048, ge=0)
    session_idle_seconds: int = Field(600, ge=1, le=86_400)
    host_memory_mib: int | None = Field(None, ge=256)
    admission: Literal["use", "size"] = "use"
    capacity_wait_seconds: float = Field(900, gt=0, le=86_400)
    listen: _Address | None = None
    public_url: str | None = Field(None, pattern=r"^https?://[a-z0-9.:\[\]-]+$")
    certificate: FilePath | None = None
    certificate_key: FilePath | None = None
    signup: Literal["open", "closed"] = "closed"
    oidc_issuer: str | None = Field(
        None, pattern=r"^(https://\S+|http://(127\.0\.0\.1|localhost)([:/]\S*)?)$"
    )
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_domains: str = ""
    oidc_name: str = "single sign-on"
    plans_file: FilePath | None = None
    ports_listen: _Address | None = None
    ports_domain: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")
    ports_certificate: FilePath | None = None
    ports_key: FilePath | None = None
    e2b_public_ports: bool = False
    secrets_key_file: Path | None = None
    decide_model: str | None = None
    decide_url: str | None = Field(None, pattern=r"^https?://[^\s/?#]+(/[^\s?#]*)?$")
    decide_api_key: SecretStr | None = None
    log_level: Literal["debug", "info", "warn", "error"] = "info"

    @field_validator(
        "runtime", "accelerator", "admission", "log_level", "ports_domain", "signup", mode="before"
    )
    @classmethod
    def _any_case(cls, value: str | None) -> str | None:
        return value and value.strip().lower()

    @field_validator("public_url", mode="before")
    @classmethod
    def _as_browsers_write_it(cls, value: str | None) -> str | None:
        value = value and value.strip().lower().rstrip("/")
        return value and value.removesuffix(":443" if value.startswith("https:") else ":80")


def read_settings(kind: type[S], hint: str = "Correct or unset it.") -> S:
    """Read settings from the environment, or raise an error that names each variable that is wrong."""
    try:
        return kind()
    except ValidationError as error:
        problems = (f"KEYVM_{str(issue['loc'][0]).upper()}: {issue['msg']}" for issue in error.errors())
        raise invalid_setting(f"{'; '.join(problems)}.", hint) from None


def load_daemon_settings() -> DaemonSettings:
    settings = read_settings(DaemonSettings)
    has_oidc = any((settings.oidc_issuer, settings.oidc_client_id, settings.oidc_client_secret))
    if has_oidc and not (settings.oidc_issuer and settings.oidc_client_id):
        raise invalid_setting("OpenID sign-in needs both KEYVM_OIDC_ISSUER and KEYVM_OIDC_CLIENT_ID.")
    if (settings.decide_url and not settings.decide_model) or (
        settings.decide_api_key and not settings.decide_url
    ):
        raise invalid_setting("An endpoint for decisions needs both KEYVM_DECIDE_URL and KEYVM_DECIDE_MODEL.")
    return settings
