"""An organization's policy: changing it, and what agents did under it."""

import contextlib
from collections.abc import AsyncIterator, Set
from dataclasses import replace
from typing import Any, get_args

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.credentials import require_room
from keyvm.features.accounts.directory import Directory
from keyvm.features.approvals import verdicts
from keyvm.features.approvals.views import cents, event_view, item_view, policy_view
from keyvm.models.approvals import EnforcedKind, Event, Policy, PolicyChange, Rule, RuleRequest, RuleText
from keyvm.models.logins import origin_of
from keyvm.resources.egress.policy import parse_host
from keyvm.store.consent_records import ActivityRecord, PolicyRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.records import Record, new_id, now

_MOST_RULES = 500


def _invalid_rule(message: str, hint: str) -> KeyvmError:
    return KeyvmError("validation_failed", message, hint=hint, details={"field": "pattern"})


def _written_rule(request: RuleRequest) -> RuleText:
    tool = request.tool
    # A prefix may end in a space on purpose, so that "git " does not also allow "gitleaks".
    pattern = request.pattern.lstrip() or request.pattern
    if request.match == "exact" and not (pattern := pattern.strip()):
        raise _invalid_rule("An exact rule needs a pattern.", "Give one, or leave match out to allow all.")
    if not pattern or tool not in get_args(EnforcedKind):
        return RuleText(tool=tool, pattern=pattern, match=request.match or "prefix")
    thing = "host" if tool == "egress" else "site"
    # As a prefix, example.com would also allow example.com.evil.test.
    if request.match != "prefix":
        with contextlib.suppress(ValueError):
            whole = str(parse_host(pattern)) if tool == "egress" else origin_of(pattern)
            return RuleText(tool=tool, pattern=whole, match="exact")
    raise _invalid_rule(
        f"The pattern of a rule for {tool} is one whole {thing}.", "Name one, or leave it empty to allow all."
    )


def _require_expected(granted: list[RequestRecord], expected: list[str] | None) -> None:
    if expected is not None and {one.id for one in granted} - set(expected):
        raise KeyvmError(
            "conflict",
            "This change would approve requests that are waiting.",
            reason="would_approve",
            hint="Look at them, and send it again with their ids in may_approve.",
            details={"requests": [item_view(one).model_dump(mode="json") for one in granted]},
        )


class Edit:
    """A policy that is being changed under its lock, and the records that are stored with it."""

    def __init__(self, policy: PolicyRecord, actor: str) -> None:
        self.policy = policy
        self._actor = actor
        self.records: list[Record] = []

    @property
    def rules(self) -> list[Rule]:
        return list(map(Rule.model_validate, self.policy.rules))

    def change(self, summary: str, project_id: str | None = None, **fields: Any) -> None:
        """Replace fields of the policy, and say so in the activity log."""
        self.policy = replace(self.policy, **fields)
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
        fields = text.model_dump(exclude={"description"}) | {"project_id": project_id}
        for rule in self.rules:
            if rule.model_dump(include=set(fields)) == fields:
                return rule
        require_room(len(self.policy.rules), _MOST_RULES, "rules in an organization")
        rule = Rule(id=new_id(), created_at=now(), **fields)
        rules = [*self.policy.rules, rule.model_dump(mode="json", exclude={"description"})]
        self.change(f"Always allow {rule.tool}: {rule.description}", project_id, rules=rules)
        return rule

    def remove_rule(self, rule: Rule) -> None:
        rules = [one for one in self.policy.rules if one["id"] != rule.id]
        self.change(f"No longer always allow {rule.tool}: {rule.description}", rule.project_id, rules=rules)


class Policies:
    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory

    def locked(self, organization_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the lock for changes to the organization's policy, budget and requests."""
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
    async def editing(
        self, organization_id: str, actor: str, may_approve: list[str] | None = None
    ) -> AsyncIterator[Edit]:
        """Yield an edit, then store it in one transaction with the answers that follow from it."""
        async with self.locked(organization_id):
            yield (edit := Edit(await self.record(organization_id), actor))
            if any(isinstance(record, ActivityRecord) for record in edit.records):
                _require_expected(await self._judge_again(edit), may_approve)
            await self._store.save(edit.policy, *edit.records)

    async def _judge_again(self, edit: Edit) -> list[RequestRecord]:
        """Apply the changed policy to the requests, and return those that it now allows."""
        granted = []
        answered = {record.id for record in edit.records}
        for request in await self._store.unexpired(RequestRecord, organization_id=edit.policy.id):
            if request.id in answered:
                continue
            is_allowed = verdicts.allows(edit.policy, request)
            if request.state == "pending" and is_allowed:
                edit.policy, allowed, event = verdicts.grant(edit.policy, request)
                edit.records += [allowed, event]
                granted.append(request)
            elif request.state == "allowed" and request.subject and not (request.decision or is_allowed):
                # A permission that the policy gave for a sign-in or a host ends with that policy.
                edit.records.append(replace(request, expires_at=now()))
        return granted

    async def without_logins(self, organization_id: str, actor: str, login_ids: Set[str]) -> list[Record]:
        """Return the records that end the rules and requests for these logins. The lock must be held."""
        edit = Edit(await self.record(organization_id), actor)
        for rule in edit.rules:
            if rule.login_id in login_ids:
                edit.remove_rule(rule)
        requests = await self._store.unexpired(RequestRecord, organization_id=organization_id)
        ended = [replace(one, expires_at=now()) for one in requests if one.login_id in login_ids]
        return [*([edit.policy] if edit.records else []), *edit.records, *ended]

    def _project_name(self, organization_id: str, project_id: str) -> str:
        project = self._directory.projects.get(project_id)
        if not project or project.deleted_at or project.organization_id != organization_id:
            raise no_such("project")
        return project.name

    async def change(self, organization_id: str, actor: str, change: PolicyChange) -> Policy:
        async with self.editing(organization_id, actor, change.may_approve) as edit:
            if change.default and change.default != edit.policy.default_mode:
                edit.change(f"The default mode is {change.default}", default_mode=change.default)
            for project_id, mode in change.projects.items():
                name = self._project_name(organization_id, project_id)
                modes = dict(edit.policy.project_modes)
                if modes.pop(project_id, None) != mode:
                    modes |= {project_id: mode} if mode else {}
                    summary = f"The mode of {name} is {mode or 'the default'}"
                    edit.change(summary, project_id, project_modes=modes)
            usd = change.spend_limit_usd
            limit = None if usd is None else cents(usd)
            if "spend_limit_usd" in change.model_fields_set and limit != edit.policy.limit_cents:
                summary = "There is no budget" if usd is None else f"The monthly budget is ${usd:,.2f}"
                edit.change(summary, limit_cents=limit)
        return policy_view(edit.policy)

    async def add_rule(self, organization_id: str, actor: str, request: RuleRequest) -> Rule:
        text = _written_rule(request)
        async with self.editing(organization_id, actor, request.may_approve) as edit:
            return edit.add_rule(text, request.project_id)

    async def holder_of_rule(self, rule_id: str, organization_ids: list[str]) -> str:
        for organization_id in organization_ids:
            if any(rule["id"] == rule_id for rule in (await self.record(organization_id)).rules):
                return organization_id
        raise no_such("rule")

    async def remove_rule(self, organization_id: str, actor: str, rule_id: str) -> Policy:
        async with self.editing(organization_id, actor) as edit:
            for rule in edit.rules:
                if rule.id == rule_id:
                    edit.remove_rule(rule)
        return policy_view(edit.policy)

    async def activity(
        self, organization_id: str, project_id: str | None, before: str | None, limit: int
    ) -> list[Event]:
        """Return events, newest first. A project's include those of the whole organization."""
        found: list[ActivityRecord] = []
        for only in [{"project_id": one} for one in (project_id, None)] if project_id else [{}]:
            found += await self._store.page(
                ActivityRecord, before=before, limit=limit, organization_id=organization_id, **only
            )
        return [event_view(one) for one in sorted(found, key=lambda one: one.id, reverse=True)[:limit]]
