"""What a cluster adds to the daemon's settings."""

from pydantic import Field, FilePath, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from keyvm.common.settings import read_settings


class ClusterSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KEYVM_", env_ignore_empty=True, str_strip_whitespace=True)

    database_url: SecretStr
    s3_url: str = Field(pattern=r"^s3://[^/\s]+(/\S*)?$")
    # Saved memory stays among nodes of one pool.
    node_pool: str = ""


class NodeSettings(ClusterSettings):
    secrets_key_file: FilePath
    # The other nodes reach this one at this address.
    node_address: str = Field(pattern=r"^\S+:[0-9]{1,5}$")
    nomad_url: str = Field("http://127.0.0.1:4646", pattern=r"^https?://\S+$")
    nomad_token: SecretStr | None = None
    mhz_per_cpu: int = Field(250, ge=1)
    lease_seconds: float = Field(15, ge=3, le=600)
    checkpoint_seconds: float = Field(300, ge=1, allow_inf_nan=False)
    release_after_seconds: float = Field(30, ge=1, allow_inf_nan=False)
    node_cache_mib: int = Field(20_480, ge=0)


def load_cluster_settings() -> ClusterSettings:
    return read_settings(ClusterSettings, "See docs/cluster.md.")


def load_node_settings() -> NodeSettings:
    return read_settings(NodeSettings, "See docs/cluster.md.")
