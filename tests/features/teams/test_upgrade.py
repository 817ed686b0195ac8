"""What revision 8 of the database makes of the rules and credentials that revision 7 stored."""

import uuid
from datetime import timedelta

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from keyvm.models.approvals import Rule
from keyvm.store.records import now

SITE = "https://shop.example.com"
_EMPTY = {str: "", int: 0, bool: False, dict: []}


class OldDatabase:
    """It has the organization `o` with the project `p`. Columns that a test leaves out get an empty value."""

    def __init__(self, connection):
        self._connection = connection
        self._config = Config(attributes={"connection": connection})
        self._config.set_main_option("script_location", "keyvm.store:migrations")
        command.upgrade(self._config, "7")
        self.clock = now() - timedelta(days=90)
        self.rules = []
        self.add("organizations", id="o")
        self.add("projects", id="p", organization_id="o")

    def _table(self, name):
        return sa.Table(name, sa.MetaData(), autoload_with=self._connection)

    def add(self, table_name, **values):
        table = self._table(table_name)
        self.clock += timedelta(seconds=1)
        row = {
            column.name: _EMPTY.get(
                dict if isinstance(column.type, sa.JSON) else column.type.python_type, self.clock
            )
            for column in table.columns
            if not column.nullable
        }
        row |= {"id": str(uuid.uuid4())} | values
        self._connection.execute(table.insert(), row)
        return row["id"]

    def rule(self, tool, pattern, action=None, logged=None, request_id=None):
        """Adds a rule, and the event that the route which made it left in the audit log."""
        self.clock += timedelta(hours=1)
        made_at = self.clock.isoformat().replace("+00:00", "Z")
        self.rules.append(
            {
                "id": str(uuid.uuid4()),
                "tool": tool,
                "pattern": pattern,
                "project_id": "p",
                "created_at": made_at,
            }
        )
        if action:
            event = {"action": action, "target_name": logged, "target_id": request_id}
            self.add("audit_events", organization_id="o", outcome="success", **event)

    def upgrade(self):
        self.add("approval_policies", id="o", rules=self.rules)
        command.upgrade(self._config, "head")

    def column(self, table_name, name):
        return dict(self._connection.execute(sa.select(*self._table(table_name).c["id", name])).all())


@pytest.fixture
def old(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/keyvm.db")
    with engine.begin() as connection:
        yield OldDatabase(connection)
    engine.dispose()


def test_rules_from_requests_are_narrowed_and_written_ones_stay(old):
    def login(username, **more):
        return old.add("site_logins", organization_id="o", site=SITE, username=username, **more)

    def sign_in_rule(username, request_id="forgotten"):
        old.rule(
            "sign_in", SITE, "answer_request", f"allow_always: Sign in to {SITE} as {username}", request_id
        )

    buyer, twin, _ = login("buyer"), login("twin", project_id="p"), login("twin")
    asked = old.add("approval_requests", action="sign_in", login_id=twin)
    old.rule("deploy", "Delete db-1", "answer_request", "allow_always: Delete db-1")
    old.rule("deploy", "Deploy staging", "add_approval_rule", "deploy: Deploy staging")
    old.rule("deploy", "Of unknown origin")
    old.rule("publish", "", "add_approval_rule", "publish: ")
    old.rule("egress", "example.com", "add_approval_rule", "egress: example.com")
    sign_in_rule("buyer")
    sign_in_rule("twin", asked)
    old.rule("sign_in", "https://a.test", "add_approval_rule", "sign_in: A.test/login")
    old.rule("create_account", SITE, "answer_request", f"allow_always: Create the account new at {SITE}")
    sign_in_rule("twin")
    sign_in_rule("deleted")
    old.rule("sign_in", "https://unknown.test")

    old.upgrade()

    rules = map(Rule.model_validate, old.column("approval_policies", "rules")["o"])
    assert [(one.match, one.description, one.login_id) for one in rules] == [
        ("exact", "Exactly “Delete db-1”", None),
        ("prefix", "Whatever begins with “Deploy staging”", None),
        ("exact", "Exactly “Of unknown origin”", None),
        ("prefix", "All", None),
        ("exact", "example.com", None),
        ("exact", f"buyer at {SITE}", buyer),
        ("exact", f"twin at {SITE}", twin),
        ("exact", "Every account at https://a.test", None),
        ("exact", f"new at {SITE}", None),
    ]
    assert len(old.column("approval_activity", "summary")) == 3, "each rule that was dropped is logged"
    assert old.column("approval_requests", "username") == {asked: "twin"}


def test_the_credentials_of_people_who_left_earlier_end(old):
    old.add("organizations", id="other")
    for person, organization, role in (
        ("stays", "o", "member"),
        ("pays", "o", "billing"),
        ("left", "other", "owner"),
    ):
        old.add("people", id=person, email=person)
        old.add("members", organization_id=organization, person_id=person, role=role)
    for person in ("stays", "pays", "left", None):
        old.add("api_keys", id=str(person), key_id=str(person), project_id="p", created_by=person)
        old.add("site_logins", id=str(person), organization_id="o", owner_id=person)

    old.upgrade()

    assert {key for key, revoked in old.column("api_keys", "revoked_at").items() if not revoked} == {
        "stays",
        "None",
    }
    assert set(old.column("site_logins", "site")) == {"stays", "None"}


@pytest.mark.parametrize("is_alone", [True, False])
def test_only_what_nobody_else_could_have_made_counts_as_the_operators(old, is_alone):
    for person in ("operator",) if is_alone else ("operator", "member"):
        old.add("people", id=person, email=person, is_operator=person == "operator")
        old.add("members", organization_id="o", person_id=person, role="owner")
        old.add("api_keys", id=person, key_id=person, project_id="p", created_by=person)
    old.add("templates", id="t", organization_id="o", slug="tools")
    old.add("template_versions", id="v", template_id="t", version=1)
    old.add("builds", organization_id="o", project_id="p", slug="tools", target_version=1, state="published")
    old.add("agent_accounts", id="a", organization_id="o")

    old.upgrade()

    assert [key for key, reaches in old.column("api_keys", "host_folders").items() if reaches] == ["operator"]
    assert old.column("template_versions", "is_operators") == {"v": is_alone}
    assert old.column("agent_accounts", "is_operators") == {"a": is_alone}
    assert old.column("template_versions", "project_id") == {"v": "p"}
