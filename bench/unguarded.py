"""A daemon that takes every request for the operator's and meters nothing: the floor of `teams`."""

from keyvm.common.home import Home
from keyvm.features.billing.limits import PlanLimits
from keyvm.features.billing.service import Billing
from keyvm.server.api import guard
from keyvm.server.api.identity import Identity
from keyvm.server.daemon import serve


def _the_operator(services, scope, headers):
    if not known:
        known.append(services.accounts.keys.authenticate(home.api_key.read_text().strip()))
    return Identity(known[0].key.key_id, known[0])


async def _nothing(*_):
    pass


home, known = Home.from_environment(), []
guard.identify, guard.note_change, guard.own_origin = _the_operator, _nothing, lambda *_: "http://127.0.0.1"
Billing._meter_machines = Billing._meter_storage = _nothing
PlanLimits.spend_request = PlanLimits.require_slot = lambda *_: None
serve(home)
