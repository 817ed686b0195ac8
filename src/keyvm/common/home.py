"""Where things are in KEYVM_HOME and KEYVM_CACHE."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

# These match all that keyvm puts at the top of each folder, and `keyvm uninstall` deletes nothing else.
HOME_ENTRIES = (
    *(
        "daemon.*",
        "start.lock",
        "api-key*",
        "plans.toml",
        "sign-ins.json*",
        "keyvm.db*",
        "keyvm.reserve",
        "node",
    ),
    *("images", "snapshots", "machines", "checkpoints", "template-memory", "staging", "blobs", "volumes"),
    *("checkouts", "protection", "trash", "build-logs", "secrets.key*", "authority.pem*", "microsandbox"),
)
CACHE_ENTRIES = ("images", "packages", "snapshots", "kvm-probe-*", "mcp")


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def cache_folder() -> Path:
    return _folder("KEYVM_CACHE", platformdirs.user_cache_path("keyvm"))


def settings_folder() -> Path:
    """No variable moves this folder, since a client may start a server without the user's variables."""
    return Path.home() / ".config" / "keyvm"


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(_folder("KEYVM_HOME", platformdirs.user_data_path("keyvm")))

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def has_daemon(self) -> bool:
        import filelock

        if not self.daemon_lock.exists():
            return False
        try:
            with filelock.FileLock(self.daemon_lock, blocking=False):
                return False
        except filelock.Timeout:
            return True

    @property
    def daemon_lock(self) -> Path:
        """The daemon holds this lock for as long as it runs."""
        return self.root / "daemon.lock"

    @property
    def start_lock(self) -> Path:
        """A client holds this lock while it starts the daemon."""
        return self.root / "start.lock"

    @property
    def daemon_address(self) -> Path:
        """This holds a `DaemonAddress`. It outlives its daemon, so the next can take the same port."""
        return self.root / "daemon.json"

    @property
    def daemon_log(self) -> Path:
        return self.root / "daemon.log"

    @property
    def api_key(self) -> Path:
        return self.root / "api-key"

    @property
    def plans(self) -> Path:
        return self.root / "plans.toml"

    @property
    def sign_ins(self) -> Path:
        """This holds the command line's session for each server."""
        return self.root / "sign-ins.json"

    @property
    def database(self) -> Path:
        return self.root / "keyvm.db"

    @property
    def node_mark(self) -> Path:
        """A cluster's node has this file in place of a database."""
        return self.root / "node"

    @property
    def images(self) -> Path:
        return self.root / "images"

    @property
    def machines(self) -> Path:
        return self.root / "machines"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def trash(self) -> Path:
        """Deleted gVisor machines are here while their files are being removed."""
        return self.root / "trash"

    @property
    def template_memory(self) -> Path:
        return self.root / "template-memory"

    @property
    def staging(self) -> Path:
        return self.root / "staging"

    @property
    def blobs(self) -> Path:
        return self.root / "blobs"

    @property
    def volumes(self) -> Path:
        return self.root / "volumes"

    @property
    def checkouts(self) -> Path:
        """This holds file-first workspaces' trees as folders. They are only a cache of the blobs."""
        return self.root / "checkouts"

    @property
    def build_logs(self) -> Path:
        return self.root / "build-logs"

    @property
    def secrets_key(self) -> Path:
        return self.root / "secrets.key"

    @property
    def authority(self) -> Path:
        """This signs the certificates with which the egress proxy puts secrets into requests."""
        return self.root / "authority.pem"

    @property
    def microsandbox(self) -> Path:
        """This holds the microsandbox runtime's images, and the disks of its running machines."""
        return self.root / "microsandbox"
