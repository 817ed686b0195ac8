"""How S3's refusals are worded and repeated, against a server on loopback that answers as S3 does."""

import http.server

import pytest
from resources.egress.servers import serving

from keyvm import KeyvmError
from keyvm.server.cluster.storage.bucket import Bucket


class Refusing(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append(self.path)
        status, code = self.server.answers[min(len(self.server.seen), len(self.server.answers)) - 1]
        body = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code></Error>'.encode() if code else b"content"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def s3(monkeypatch):
    with serving(Refusing) as server:
        given = {
            "ENDPOINT": f"http://127.0.0.1:{server.port}",
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
        }
        for name, value in given.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", given["ENDPOINT"])
        yield server


@pytest.mark.parametrize(
    ("status", "code", "reason", "retryable"),
    [
        (404, "NoSuchKey", "object_damaged", False),
        (404, "NoSuchBucket", "bucket_not_found", False),
        (403, "SignatureDoesNotMatch", "bucket_denied", False),
        (500, "InternalError", "bucket_unavailable", True),
    ],
)
def test_a_refusal_names_its_cause(s3, status, code, reason, retryable):
    s3.answers = [(status, code)]
    with pytest.raises(KeyvmError) as refusal:
        Bucket("s3://ours").get("key")
    assert (refusal.value.reason, refusal.value.retryable) == (reason, retryable)
    assert status == 404 or code in refusal.value.message


def test_a_request_outlasts_a_slow_down(s3):
    s3.answers = [(503, "SlowDown")] * 5 + [(200, None)]
    assert Bucket("s3://ours").get("key") == b"content"
