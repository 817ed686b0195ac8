"""What one caller may reach in a project: how much network, which secrets, and the host's folders."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from keyvm.common.errors import KeyvmError
from keyvm.models.egress import EgressPolicy
from keyvm.models.workspaces import SANDBOX_LABEL
from keyvm.resources.egress import ceilings
from keyvm.resources.templates.catalog import Version
from keyvm.store.records import BuildRecord, ProjectRecord, WorkspaceRecord


def _above_ceiling(message: str, hint: str) -> KeyvmError:
    return KeyvmError("forbidden", message, reason="above_ceiling", hint=hint)


def _not_your_template(slug: str, how: str) -> KeyvmError:
    hint = f"Build under a new name, with `base: {slug}`."
    return KeyvmError(
        "forbidden", f"The template {slug} was built {how}.", reason="not_your_template", hint=hint
    )


def host_folders_refusal(message: str, hint: str) -> KeyvmError:
    return KeyvmError("forbidden", message, reason="host_folders", hint=hint)


@dataclass(frozen=True)
class Clearance:
    project: ProjectRecord
    # This is the key or the person who is calling.
    actor_id: str
    has_host_folders: bool = False
    egress_ceiling: ceilings.Stored | None = None
    # If the caller's key is limited to some secrets, these are their names.
    key_secrets: Collection[str] | None = None
    # For a model on an MCP server, these are the secrets of the template that its user chose for that server.
    # They are None for any other caller.
    agent_secrets: frozenset[str] | None = None
    # If that server is pinned, this is its workspace's key.
    agent_key: str | None = None

    def sees(self, workspace: WorkspaceRecord) -> bool:
        """Tell whether the workspace exists for this caller. Even its errors may quote the host's files."""
        if not workspace.mounts:
            return True
        # The user gave the project in a shell server's sandbox to a coding agent, and to no other.
        is_anothers = SANDBOX_LABEL in workspace.labels and workspace.key != self.agent_key
        return self.has_host_folders and not (self.agent_secrets is not None and is_anothers)

    def require_use(self, workspace: WorkspaceRecord) -> None:
        """Refuse a workspace through which the caller would get more than it may have."""
        if not self.sees(workspace):
            raise host_folders_refusal("This workspace is the operator's.", "Choose another key.")
        if ceiling := self.egress_ceiling:
            in_force = ceilings.narrowed(workspace.egress, self.project.egress_ceiling)
            if beyond := ceilings.excess(vars(in_force), ceiling):
                raise _above_ceiling(
                    f"The workspace's network allows {beyond}, and this key's ceiling does not.",
                    "Open another workspace, or ask the user to narrow this one with `keyvm egress`.",
                )
        if self.key_secrets is not None:
            self.require_secrets(workspace.secrets)

    def require_network(self, policy: EgressPolicy) -> None:
        for whose, ceiling, hint in (
            ("project", self.project.egress_ceiling, "An admin sets it with `keyvm projects ceiling`."),
            ("key", self.egress_ceiling, "It never changes, so more takes another key."),
        ):
            if beyond := ceilings.excess(vars(policy), ceiling):
                message = f"The {whose}'s network ceiling does not allow {beyond}."
                raise _above_ceiling(message, f"Ask for less. {hint}")

    def require_may_pull(self) -> None:
        """Refuse an image to an agent under a ceiling, since the host calls whichever registry it names."""
        if self.agent_secrets is not None and self.project.egress_ceiling:
            message = "The project has a network ceiling, so an agent cannot have an image pulled."
            raise _above_ceiling(message, "Use a template, or ask the user to build one from the image.")

    def may_bind(self, secret: str) -> bool:
        given = self.agent_secrets if self.key_secrets is None else self.key_secrets
        return given is None or secret in given

    def require_secrets(self, names: Iterable[str] | None) -> None:
        if refused := sorted(name for name in names or () if not self.may_bind(name)):
            raise KeyvmError(
                "forbidden",
                f"You were not given the secret {', '.join(refused)}.",
                reason="secret_not_given",
                hint="Ask the user for a key that has it (`keyvm keys create NAME --secrets ...`).",
                details={"names": refused},
            )

    def require_may_manage_secrets(self) -> None:
        """Refuse a key that is limited to some secrets, which could otherwise free one from its hosts."""
        if self.key_secrets is not None:
            message = "This key is limited to some secrets, and cannot change any."
            raise KeyvmError("forbidden", message, reason="secret_not_given", hint="Use the console.")

    def require_may_change(self, versions: Iterable[Version], builds: Iterable[BuildRecord] = ()) -> None:
        """Refuse another's template to a limited caller, whose code would run where it may not reach.

        `builds` are the template's unfinished ones, whose versions will follow.
        """
        makers = [(one.slug, one.record.built_by, one.record.project_id) for one in versions if one.record]
        makers += [(one.slug, one.request.get("built_by"), one.project_id) for one in builds]
        is_limited = bool(self.egress_ceiling) or self.key_secrets is not None
        for slug, built_by, project_id in makers:
            if is_limited and built_by != self.actor_id:
                raise _not_your_template(slug, "by someone else")
            if self.agent_secrets is not None and project_id != self.project.id:
                raise _not_your_template(slug, "in another project")
