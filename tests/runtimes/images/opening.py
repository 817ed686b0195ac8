"""Opening a key with an image, over /v1."""

from harness import HELD


def open_image(daemon, key, image):
    return daemon.open(key, template=None, image=image)


def failure_to_open(daemon, key, image):
    response = daemon.api.post("/v1/workspaces/open", json={"key": key, "image": image}, headers=HELD)
    assert response.is_success, response.text
    operation = response.json()["operation"]
    while operation["state"] in ("queued", "running"):
        operation = daemon.api.get(f"/v1/operations/{operation['id']}", headers=HELD).json()["operation"]
    assert operation["state"] == "failed"
    assert operation["error"]["details"]["hint"]
    return operation["error"]
