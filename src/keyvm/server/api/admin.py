"""Routes for the operator and their billing system, and the feedback that reaches them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.feedback import Feedback, FeedbackReceipt, FeedbackRequest
from keyvm.models.teams import EmailRequest, Link
from keyvm.models.usage import BillingChange, Customer
from keyvm.server.api.account import Administrator
from keyvm.server.api.context import Cursor, InProject, Limit
from keyvm.server.api.replies import page_of
from keyvm.server.api.usage import OR_CSV, Question

router = APIRouter(prefix="/v1", tags=["admin"])


@router.post("/admin/links", status_code=201)
async def issue_operator_link(admin: Administrator) -> Link:
    """Return a link that signs in as the operator, once."""
    sign_in = admin.services.accounts.sign_in
    token = sign_in.links.issue(await sign_in.operator())
    return Link(url=f"{admin.origin}/console/link#token={token}", expires_at=sign_in.links.expiry)


@router.post("/admin/password-resets", status_code=201)
async def issue_password_reset(body: EmailRequest, admin: Administrator) -> Link:
    accounts = admin.services.accounts
    admin.trail.target(None, body.email)
    # On a new server the operator's own account does not exist until it is asked for.
    await accounts.sign_in.operator()
    if not (person := accounts.people.by_email.get(body.email)) or person.identity:
        raise KeyvmError(
            "not_found", "No account with a password has that address.", hint="Check its spelling."
        )
    resets = accounts.sign_in.resets
    origin = admin.services.public_url or admin.origin
    return Link(url=f"{origin}/console/reset#token={resets.issue(person)}", expires_at=resets.expiry)


@router.get("/admin/organizations", response_model=Page[Customer])
async def list_customers(admin: Administrator, limit: Limit = 50, cursor: Cursor = None) -> object:
    rest = sorted(one for one in admin.services.accounts.directory.organizations if one > (cursor or ""))
    return page_of(list(map(admin.services.billing.customer, rest[: limit + 1])), limit)


@router.get("/admin/organizations/{organization_id}")
async def get_customer(organization_id: str, admin: Administrator) -> Customer:
    return admin.services.billing.customer(admin.organization(organization_id))


@router.get("/admin/organizations/{organization_id}/usage", responses=OR_CSV)
async def get_customer_usage(organization_id: str, admin: Administrator, question: Question) -> Response:
    return await question.answer(admin.services, admin.organization(organization_id))


@router.patch("/admin/organizations/{organization_id}/billing")
async def set_billing(organization_id: str, body: BillingChange, admin: Administrator) -> Customer:
    await admin.services.billing.customers.set_billing(admin.organization(organization_id), body)
    return admin.services.billing.customer(organization_id)


@router.post(
    "/feedback", status_code=201, responses={200: {"model": FeedbackReceipt, "description": "A repeat"}}
)
async def send_feedback(body: FeedbackRequest, control: InProject, response: Response) -> FeedbackReceipt:
    receipt = await control.services.accounts.inbox.receive(control.caller, body)
    response.status_code = 200 if receipt.duplicate else 201
    return receipt


@router.get("/admin/feedback", response_model=Page[Feedback])
async def list_feedback(
    admin: Administrator, limit: Annotated[int, Query(ge=1, le=20)] = 20, cursor: Cursor = None
) -> object:
    """List the feedback, newest first."""
    return page_of(await admin.services.accounts.inbox.page(cursor, limit + 1), limit)


@router.delete("/admin/feedback/{feedback_id}", status_code=204)
async def discard_feedback(feedback_id: str, admin: Administrator) -> None:
    await admin.services.accounts.inbox.discard(feedback_id)
