"""The operator's inbox."""

import asyncio
from datetime import timedelta

from keyvm.common.logs import redact
from keyvm.features.accounts.credentials import digest
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.models.feedback import Feedback, FeedbackReceipt, FeedbackRequest
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import FeedbackRecord

_OF_A_SENDER = Rate(10, 3600)
_OF_AN_ORGANIZATION = Rate(100, 86_400)
_REPEAT_TIME = timedelta(hours=24)


class Inbox:
    def __init__(self, store: Store, throttle: Throttle) -> None:
        self._store = store
        self._throttle = throttle
        self._receiving = asyncio.Lock()

    async def receive(self, caller: Caller, request: FeedbackRequest) -> FeedbackReceipt:
        sender = caller.actor_id
        organization_id = caller.key.organization_id
        fingerprint = digest(" ".join([sender, *request.message.casefold().split()]))
        async with self._receiving:
            same = await self._store.page(FeedbackRecord, before=None, limit=1, fingerprint=fingerprint)
            if same and same[0].created_at > now() - _REPEAT_TIME:
                return FeedbackReceipt(id=same[0].id, received_at=same[0].created_at, duplicate=True)
            self._throttle.admit(
                "messages",
                (("feedback", sender), _OF_A_SENDER),
                (("feedback", organization_id), _OF_AN_ORGANIZATION),
            )
            record = FeedbackRecord(
                organization_id=organization_id,
                sender_id=sender,
                sender_name=caller.name,
                category=request.category,
                # A pasted log may have a key in it.
                message=redact(request.message),
                context={name: redact(value) for name, value in request.context.items()},
                fingerprint=fingerprint,
            )
            await self._store.save(record)
        return FeedbackReceipt(id=record.id, received_at=record.created_at, duplicate=False)

    async def page(self, before: str | None, limit: int) -> list[Feedback]:
        found = await self._store.page(FeedbackRecord, before=before, limit=limit)
        return [Feedback.model_validate(one, from_attributes=True) for one in found]

    async def discard(self, feedback_id: str) -> None:
        await self._store.delete_all(FeedbackRecord, id=feedback_id)
