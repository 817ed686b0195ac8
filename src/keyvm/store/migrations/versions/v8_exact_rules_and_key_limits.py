"""Rules that cover one request, credentials that end when their person leaves, and the limits of keys."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op

from keyvm.store.records import new_id

revision = "8"
down_revision = "7"

_TIME = sa.DateTime(timezone=True)
_TYPES: dict[str, Any] = {"created_at": _TIME, "revoked_at": _TIME, "rules": sa.JSON}
_WORKERS = ("owner", "admin", "member")
# How the summary of a request about an account begins and ends.
_SUMMARIES = {"sign_in": ("Sign in to {} as ", ""), "create_account": ("Create the account ", " at {}")}
Rule = dict[str, Any]


def _table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *(sa.column(one, _TYPES.get(one)) for one in columns.split()))


_accounts = _table("agent_accounts", "organization_id is_operators")
_activity = _table(
    "approval_activity", "id created_at organization_id project_id actor kind summary outcome amount_cents"
)
_audit = _table(
    "audit_events", "created_at organization_id actor_type actor_id action outcome target_id target_name"
)
_builds = _table("builds", "organization_id project_id slug target_version state")
_keys = _table("api_keys", "project_id created_by revoked_at host_folders")
_logins = _table("site_logins", "id created_at organization_id project_id owner_id site username")
_members = _table("members", "organization_id person_id role")
_people = _table("people", "id is_operator")
_policies = _table("approval_policies", "id rules")
_projects = _table("projects", "id organization_id")
_requests = _table("approval_requests", "id action login_id username")
_templates = _table("templates", "id organization_id slug")
_versions = _table("template_versions", "template_id version project_id is_operators")


def _rows(query: sa.Select[Any]) -> Sequence[sa.Row[Any]]:
    return op.get_bind().execute(query).all()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _add_columns() -> None:
    added: dict[str, list[sa.Column[Any]]] = {
        "agent_accounts": [_flag("is_operators")],
        "api_keys": [
            sa.Column("egress_ceiling", sa.JSON),
            sa.Column("secrets", sa.JSON),
            _flag("host_folders"),
        ],
        "ports": [sa.Column("callback_issuer", sa.String)],
        "projects": [sa.Column("egress_ceiling", sa.JSON)],
        "sessions": [_flag("ends_with_daemon")],
        "site_logins": [_flag("is_taken_over")],
        "template_versions": [
            sa.Column("project_id", sa.String),
            sa.Column("built_by", sa.String),
            _flag("is_operators"),
        ],
        "workspaces": [sa.Column("notice", sa.String)],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)


def _origin(organization_id: str, rule: Rule, action: str) -> Sequence[sa.Row[Any]]:
    """Return the audit events that could have made the rule. Each is logged just after its change."""
    made_at = datetime.fromisoformat(rule["created_at"])
    return _rows(
        _audit.select()
        .filter_by(organization_id=organization_id, action=action, outcome="success")
        .where(_audit.c.created_at.between(made_at, made_at + timedelta(minutes=1)))
        .order_by(_audit.c.created_at)
    )


def _was_written(organization_id: str, rule: Rule) -> bool:
    """Tell whether an admin wrote the rule. The log has a site as it was typed, and not as it is stored."""
    for event in _origin(organization_id, rule, "add_approval_rule"):
        tool, _, typed = event.target_name.partition(": ")
        if tool in _SUMMARIES:
            is_same = rule["pattern"].partition("://")[2] in typed.lower()
        else:
            is_same = typed == rule["pattern"]
        if tool == rule["tool"] and is_same:
            return True
    return False


def _login_of(organization_id: str, rule: Rule, request_id: str, username: str) -> str | None:
    """Return the login that was asked for. Requests are kept for a month, so later its name must do."""
    logins = _logins.select().filter_by(organization_id=organization_id, site=rule["pattern"])
    if asked := _rows(_requests.select().filter_by(id=request_id)):
        found = _rows(logins.filter_by(id=asked[0].login_id))
    else:
        existed = _logins.c.created_at <= datetime.fromisoformat(rule["created_at"])
        named = _rows(logins.filter_by(username=username).where(existed))
        found = [
            one for one in named if not rule["project_id"] or one.project_id in (None, rule["project_id"])
        ]
    return found[0].id if len(found) == 1 else None


def _narrowed(organization_id: str, rule: Rule) -> Rule | None:
    """Return the rule for exactly the request that it was made from, or None if that is no longer known."""
    tool = rule["tool"]
    pattern = rule["pattern"]
    if not pattern:
        return rule | {"match": "prefix"}
    is_written = _was_written(organization_id, rule)
    if tool not in _SUMMARIES:
        return rule | {"match": "prefix" if is_written and tool != "egress" else "exact"}
    rule = rule | {"match": "exact"}
    start, end = (part.format(pattern) for part in _SUMMARIES[tool])
    start = f"allow_always: {start}"
    for event in _origin(organization_id, rule, "answer_request"):
        if event.target_name.startswith(start) and event.target_name.endswith(end):
            username = event.target_name.removeprefix(start).removesuffix(end)
            if tool == "create_account":
                return rule | {"username": username}
            login_id = _login_of(organization_id, rule, event.target_id, username)
            return rule | {"login_id": login_id, "username": username} if login_id else None
    return rule if is_written else None


def _note_removal(organization_id: str, rule: Rule) -> None:
    summary = f"No longer always allow {rule['tool']}: {rule['pattern']}, which covered every account there"
    event = {
        "id": new_id(),
        "created_at": datetime.now(UTC),
        "organization_id": organization_id,
        "project_id": rule["project_id"],
        "actor": "keyvm",
        "kind": "mode",
        "summary": summary,
        "outcome": "done",
        "amount_cents": 0,
    }
    op.execute(_activity.insert().values(event))


def _narrow_rules() -> None:
    for policy in _rows(_policies.select()):
        rules = []
        for rule in policy.rules:
            if narrowed := _narrowed(policy.id, rule):
                rules.append(narrowed)
            else:
                _note_removal(policy.id, rule)
        op.execute(_policies.update().filter_by(id=policy.id).values(rules=rules))
    username = sa.select(_logins.c.username).where(_logins.c.id == _requests.c.login_id).scalar_subquery()
    op.execute(_requests.update().filter_by(action="sign_in").values(username=username))


def _end_credentials_of_former_members() -> None:
    works = _members.c.role.in_(_WORKERS)
    maker_works = sa.exists().where(
        works,
        _members.c.person_id == _keys.c.created_by,
        _members.c.organization_id == _projects.c.organization_id,
        _projects.c.id == _keys.c.project_id,
    )
    op.execute(
        _keys.update()
        .where(_keys.c.created_by.is_not(None), _keys.c.revoked_at.is_(None), ~maker_works)
        .values(revoked_at=datetime.now(UTC))
    )
    owner_works = sa.exists().where(
        works,
        _members.c.person_id == _logins.c.owner_id,
        _members.c.organization_id == _logins.c.organization_id,
    )
    op.execute(_logins.delete().where(_logins.c.owner_id.is_not(None), ~owner_works))


def _mark_what_is_the_operators() -> None:
    """The operator's keys keep their reach. Templates and accounts do if nobody else could have made them."""
    operator = sa.select(_people.c.id).filter_by(is_operator=True)
    op.execute(_keys.update().where(_keys.c.created_by.in_(operator)).values(host_folders=True))
    shared = sa.union(
        sa.select(_members.c.organization_id).where(_members.c.person_id.not_in(operator)),
        sa.select(_audit.c.organization_id).where(
            _audit.c.actor_type == "user", _audit.c.actor_id.not_in(operator)
        ),
    )
    op.execute(_accounts.update().where(_accounts.c.organization_id.not_in(shared)).values(is_operators=True))
    own = sa.select(_templates.c.id).where(_templates.c.organization_id.not_in(shared))
    op.execute(_versions.update().where(_versions.c.template_id.in_(own)).values(is_operators=True))


def _note_where_versions_were_built() -> None:
    project = sa.select(sa.func.min(_builds.c.project_id)).where(
        _templates.c.id == _versions.c.template_id,
        _builds.c.organization_id == _templates.c.organization_id,
        _builds.c.slug == _templates.c.slug,
        _builds.c.target_version == _versions.c.version,
        _builds.c.state == "published",
    )
    op.execute(_versions.update().values(project_id=project.scalar_subquery()))


def upgrade() -> None:
    _add_columns()
    _mark_what_is_the_operators()
    _note_where_versions_were_built()
    _end_credentials_of_former_members()
    _narrow_rules()
