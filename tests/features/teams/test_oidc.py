import httpx
import pytest
from features.teams.people import PASSWORD, Person, succeeded
from features.teams.provider import openid_provider
from harness import refusal
from joserfc.jwk import RSAKey


@pytest.mark.heavy
def test_a_provider_signs_in_the_invited_and_nobody_else(new_server):
    with openid_provider() as provider:
        server = new_server(KEYVM_SIGNUP="closed", **provider.settings).start()

        def sign_in(forged=(), **claims):
            provider.claims = {"sub": "1", "email": "Ada@example.com"} | claims
            begun = succeeded(server.send("POST", "/v1/auth/oidc/start"))
            back = httpx.URL(server.http.get(begun["url"]).headers["location"]).params
            return server.send(
                "POST", "/v1/auth/oidc/finish", json={"token": begun["token"], **back, **dict(forged)}
            )

        link = {"token": server.api.post("/v1/admin/links").json()["url"].partition("=")[2]}
        operator = Person(server, succeeded(server.send("POST", "/v1/auth/links/redeem", json=link)))
        assert refusal(sign_in())[2] == "signup_closed"
        operator.invite("admin", "ada@example.com")
        assert refusal(sign_in(email_verified=False))[2] == "email_unverified"
        assert refusal(sign_in({"state": "another"}))[2] == "invalid_link"
        for wrong in ({"aud": "another"}, {"iss": "https://evil.example"}, {"nonce": "old"}, {"exp": 1}):
            assert refusal(sign_in(**wrong))[2] == "oidc_failed"
        provider.key = RSAKey.generate_key(2048)
        assert refusal(sign_in())[2] == "oidc_failed"
        provider.key = provider.published

        ada = Person(server, succeeded(sign_in()))
        assert ada.json("GET", "/v1/me")["memberships"] == [
            {"id": operator.organization, "name": "local", "role": "admin"}
        ]
        assert succeeded(sign_in(email="renamed@example.com"))["user"] == ada.user
        assert (
            refusal(ada.send("POST", "/v1/auth/password/change", json={"new_password": PASSWORD}))[2]
            == "oidc_account"
        )
        former = operator.colleague().user
        succeeded(operator.send("DELETE", f"{operator.path}/members/{former['id']}"))
        with_password = former["email"]
        operator.invite(email=with_password)
        assert refusal(sign_in(sub="2", email=with_password))[2] == "email_taken"


def test_an_address_counts_wherever_the_provider_vouches_for_it(new_server):
    with openid_provider() as provider:
        server = new_server(KEYVM_OIDC_DOMAINS="Ours.example, b.example", **provider.settings).start()
        verified = {"email": "a@example.com", "email_verified": True}
        for number, (in_token, user_info, outcome) in enumerate(
            [
                ({}, verified, "a@example.com"),
                ({"email": "b@example.com"}, verified | {"email": "b@example.com"}, "b@example.com"),
                ({"email": "other@example.com"}, {"email_verified": True}, "email_unverified"),
                ({"email": "other@example.com"}, verified | {"email": "c@example.com"}, "c@example.com"),
                ({}, verified | {"sub": "another"}, "oidc_failed"),
                ({"email": "d@example.com", "xms_edov": True}, {"email": "d@example.com"}, "d@example.com"),
                ({"email": "e@ours.example"}, {}, "e@ours.example"),
                ({"email": "f@ours.example", "email_verified": False}, {}, "email_unverified"),
                ({"email": "g@theirs.example"}, {}, "email_unverified"),
            ]
        ):
            provider.claims = {"sub": str(number), "email_verified": None} | in_token
            provider.user_info = user_info
            begun = succeeded(server.send("POST", "/v1/auth/oidc/start"))
            back = httpx.URL(server.http.get(begun["url"]).headers["location"]).params
            answer = server.send("POST", "/v1/auth/oidc/finish", json={"token": begun["token"], **back})
            assert (answer.json()["user"]["email"] if answer.is_success else refusal(answer)[2]) == outcome
