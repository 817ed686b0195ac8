"""An organization's policy: changing it, and what agents did under it."""

import contextlib
from collections.abc import AsyncIterator
from typing import get_args

from keyvm.accounts.credentials import require_room
from keyvm.accounts.directory import Directory
from keyvm.approvals import judging
from keyvm.approvals.views import cents, event_view, policy_view
from keyvm.errors import KeyvmError, no_such
from keyvm.models.approvals import EnforcedKind, Event, Policy, PolicyChange, Rule, RuleRequest, RuleText
from keyvm.models.logins import origin_of
from keyvm.network.policy import parse_host
from keyvm.store.consent_records import ActivityRecord, PolicyRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.records import Record, new_id, now

_MOST_RULES = 500


def _normal_pattern(request: RuleRequest) -> str:
    if not request.pattern or request.tool not in get_args(EnforcedKind):
        return request.pattern
    try:
        return str(parse_host(request.pattern)) if request.tool == "egress" else origin_of(request.pattern)
    except ValueError:
        thing = "host" if request.tool == "egress" else "site"
        raise KeyvmError(
            "validation_failed",
            f"The pattern of a rule for {request.tool} is one {thing}.",
            hint="Name one, or leave it empty to allow all.",
        ) from None


class Edit:
    """A policy under its lock, and what is stored with it."""

    def __init__(self, policy: PolicyRecord, actor: str) -> None:
        self.policy, self._actor = policy, actor
        self.records: list[Record] = []

    def note(self, summary: str, project_id: str | None = None) -> None:
        self.records.append(
            ActivityRecord(
                organization_id=self.policy.id,
                project_id=project_id,
                actor=self._actor,
                kind="mode",
                summary=summary,
            )
        )

    def add_rule(self, text: RuleText, project_id: str | None) -> Rule:
        for rule in map(Rule.model_validate, self.policy.rules):
            if (rule.tool, rule.pattern, rule.project_id) == (text.tool, text.pattern, project_id):
                return rule
        require_room(len(self.policy.rules), _MOST_RULES, "rules in an organization")
        rule = Rule(id=new_id(), project_id=project_id, created_at=now(), **text.model_dump())
        self.policy.rules.append(rule.model_dump(mode="json"))
        self.note(f"Always allow {text.tool}: {text.pattern or 'all'}", project_id)
        return rule


class Policies:
    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory

    def locked(self, organization_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Held for every change to its policy, its budget and its requests."""
        return self._store.locked(f"approvals {organization_id}")

    async def is_in_use(self, organization_id: str) -> bool:
        return bool(await self._store.values(PolicyRecord, "id", id=organization_id))

    async def record(self, organization_id: str) -> PolicyRecord:
        return await self._store.find_one(PolicyRecord, id=organization_id) or PolicyRecord(
            id=organization_id
        )

    async def get(self, organization_id: str, project_id: str | None) -> Policy:
        return policy_view(await self.record(organization_id), project_id)

    @contextlib.asynccontextmanager
    async def editing(self, organization_id: str, actor: str) -> AsyncIterator[Edit]:
        """Stores the edit in one transaction with the answers that follow from it."""
        async with self.locked(organization_id):
            yield (edit := Edit(await self.record(organization_id), actor))
            if any(isinstance(record, ActivityRecord) for record in edit.records):
                await self._judge_again(edit)
            await self._store.save(edit.policy, *edit.records)

    async def _judge_again(self, edit: Edit) -> None:
        policy, answered = edit.policy, {record.id for record in edit.records}
        for request in await self._store.unexpired(RequestRecord, organization_id=policy.id):
            if request.id in answered:
                continue
            is_allowed = judging.allows(policy, request)
            if request.state == "pending" and is_allowed:
                edit.records += [request, judging.grant(policy, request)]
            elif request.state == "allowed" and request.subject and not (request.decision or is_allowed):
                # Leave that the policy gave for a sign-in or a host ends with that policy.
                request.expires_at = now()
                edit.records.append(request)

    def _project_name(self, organization_id: str, project_id: str) -> str:
        project = self._directory.projects.get(project_id)
        if not project or project.organization_id != organization_id:
            raise no_such("project")
        return project.name

    async def change(self, organization_id: str, actor: str, change: PolicyChange) -> Policy:
        async with self.editing(organization_id, actor) as edit:
            policy = edit.policy
            if change.default and change.default != policy.default_mode:
                policy.default_mode = change.default
                edit.note(f"The default mode is {change.default}")
            for project_id, mode in change.projects.items():
                name = self._project_name(organization_id, project_id)
                if policy.project_modes.pop(project_id, None) != mode:
                    edit.note(f"The mode of {name} is {mode or 'the default'}", project_id)
                policy.project_modes |= {project_id: mode} if mode else {}
            usd = change.spend_limit_usd
            limit = None if usd is None else cents(usd)
            if "spend_limit_usd" in change.model_fields_set and limit != policy.limit_cents:
                policy.limit_cents = limit
                edit.note("There is no budget" if usd is None else f"The monthly budget is ${usd:,.2f}")
        return policy_view(policy)

    async def add_rule(self, organization_id: str, actor: str, request: RuleRequest) -> Rule:
        text = RuleText(tool=request.tool, pattern=_normal_pattern(request))
        async with self.editing(organization_id, actor) as edit:
            return edit.add_rule(text, request.project_id)

    async def holder_of_rule(self, rule_id: str, organization_ids: list[str]) -> str:
        for organization_id in organization_ids:
            if any(rule["id"] == rule_id for rule in (await self.record(organization_id)).rules):
                return organization_id
        raise no_such("rule")

    async def remove_rule(self, organization_id: str, actor: str, rule_id: str) -> Policy:
        async with self.editing(organization_id, actor) as edit:
            for rule in [one for one in edit.policy.rules if one["id"] == rule_id]:
                edit.policy.rules.remove(rule)
                edit.note(
                    f"No longer always allow {rule['tool']}: {rule['pattern'] or 'all'}", rule["project_id"]
                )
        return policy_view(edit.policy)

    async def activity(
        self, organization_id: str, project_id: str | None, before: str | None, limit: int
    ) -> list[Event]:
        """Newest first. A project's includes what concerns the whole organization."""
        found: list[ActivityRecord] = []
        for only in [{"project_id": one} for one in (project_id, None)] if project_id else [{}]:
            found += await self._store.page(
                ActivityRecord, before=before, limit=limit, organization_id=organization_id, **only
            )
        return [event_view(one) for one in sorted(found, key=lambda one: one.id, reverse=True)[:limit]]
