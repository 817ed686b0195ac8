"""An agent that asks and a person who answers, over /v1."""

import sqlite3
from contextlib import closing

from features.teams.people import succeeded

SITE = "https://shop.example.com"
# With what JSON, a URL or a page would escape.
SECRET = 'Tr0ub4dor&3 <"é\\>'


def ask(key, kind="deploy", summary="Deploy the site", **more):
    return succeeded(key.api.post("/v1/approval-requests", json={"kind": kind, "summary": summary, **more}))


def state_of(key, request, wait=0):
    path = f"/v1/approval-requests/{request['id']}"
    return succeeded(key.api.get(path, headers={"Prefer": f"wait={wait}"}))["state"]


def waiting(person):
    return person.json("GET", "/v1/needs-you", params={"organization_id": person.organization})["data"]


def answer(person, request_id, decision=None, **more):
    return person.send("POST", f"/v1/needs-you/{request_id}/answer", json={"decision": decision, **more})


def set_policy(person, **change):
    return person.json("PUT", "/v1/approval-policy", json=change)


def save_login(person, **fields):
    body = {"site": SITE, "username": "buyer", "password": SECRET} | fields
    return person.json("POST", "/v1/site-logins", json=body)


def stored(server):
    """What the database has of approvals and logins."""
    tables = ("approval_policies", "approval_requests", "approval_activity", "site_logins", "login_links")
    with closing(sqlite3.connect(f"file:{server.home}/keyvm.db?mode=ro", uri=True)) as database:
        return {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in tables}


def holders_of(server, *values):
    """The database's files and the logs that have one of the values."""
    files = [
        *server.home.glob("keyvm.db*"),
        *server.home.glob("*.log"),
        *server.home.glob("machines/*/*.log"),
    ]
    assert {"keyvm.db", "daemon.log"} <= {file.name for file in files}
    return [file for file in files if any(value.encode() in file.read_bytes() for value in values)]
