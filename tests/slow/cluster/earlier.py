"""A single host's home with one of everything, which the cluster is then made of."""

import signal
from types import SimpleNamespace

from client.support import client_of, sh
from features.ports.visiting import serve_site, token_for
from harness import Counter, Daemon
from resources.templates.recipes import build

PERSON = {"email": "owner@example.com", "password": "correct horse battery"}


def fill_home(home):
    daemon = Daemon(home, KEYVM_SIGNUP="open").start()
    try:
        with client_of(daemon) as client:
            built = build(client, "earlier", "echo baked | tee /etc/baked")
            client.volumes.open("earlier")
            client.secrets.set("EARLIER", "sealed")
            tree = client.open("earlier/tree", template="minimal", mode="file_first")
            tree.files.write("note", "in a tree")
            lodger = client.open("earlier/lodger", template="earlier", volumes={"/data": "earlier"})
            sh(lodger, "echo shared >/data/note")
        counting = daemon.open("earlier/counting", secrets=["EARLIER"])
        counter = Counter(counting)
        assert counter.next() == 1
        counting.result("/snapshot", label="one")
        assert counter.next() == 2
        serve_site(counting)
        daemon.api.post("/v1/auth/signup", json=PERSON).raise_for_status()
        return SimpleNamespace(
            ids=[tree.id, lodger.id, counting.id],
            counter=counter,
            build_id=built.id,
            token=token_for(counting),
        )
    finally:
        daemon.kill(signal.SIGTERM)
