"""The user, folder and environment that the workspace's template gives to commands and files."""

from keyvm.guest.users import User, find_user

_NOBODY_LEFT = User("root", 0, 0, (), "/")
_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "SHELL": "/bin/bash",
}
_UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
}


class Defaults:
    def __init__(self) -> None:
        self.user_name = "root"
        self.folder = "/"
        self._env = _ENVIRONMENT

    def configure(self, user: str, cwd: str, env: dict[str, str]) -> None:
        self.user_name = user
        self.folder = cwd
        self._env = _ENVIRONMENT | env

    def search_first(self, folders: list[str]) -> None:
        self._env = self._env | {"PATH": ":".join([*folders, self._env["PATH"]])}

    def environment(self, in_terminal: bool) -> dict[str, str]:
        return ({"TERM": "xterm-256color"} if in_terminal else _UNATTENDED) | self._env

    @property
    def user(self) -> User:
        """Return the default user, or root if that was removed, so that the workspace can be repaired."""
        return find_user(self.user_name) or _NOBODY_LEFT
