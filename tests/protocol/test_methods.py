"""What mypy cannot see of the typed messages: the bytes, and the API's models that are passed on whole."""

import pytest

from keyvm.models import browser, commands, computer, files, logins, terminals
from keyvm.protocol import helper_methods, methods
from keyvm.protocol.messages import encode

FOR_THE_HOST = {"stdin", "secret_refs", "burst", "burst_vcpus", "burst_memory_mib"}


def test_a_request_is_its_method_and_then_its_fields():
    request = methods.LAYERS_APPLY({"skip": 2}, b"data")
    assert encode(*request) == b'\0\0\0\x32\0\0\0\4{"method": "layers", "action": "apply", "skip": 2}data'


@pytest.mark.parametrize(
    ("model", "left_out", "added", "fields"),
    [
        (commands.ExecRequest, FOR_THE_HOST, set(), methods.Command),
        (commands.RunRequest, FOR_THE_HOST, set(), methods.Run),
        (terminals.TerminalRequest, FOR_THE_HOST, set(), methods.Command),
        (files.SearchRequest, set(), set(), methods.Search),
        (files.PatchRequest, {"content"}, set(), methods.PatchFile),
        (computer.ActionsRequest, set(), set(), helper_methods.Actions),
        (browser.ScreenshotRequest, set(), set(), helper_methods.Visit),
        (browser.ContentRequest, set(), set(), helper_methods.Visit),
        (logins.FillRequest, {"site", "account"}, {"origins"}, helper_methods.SignIn),
    ],
)
def test_a_model_that_is_passed_on_has_the_fields_of_its_request(model, left_out, added, fields):
    sent = model.model_fields.keys() - left_out | added
    assert fields.__required_keys__ <= sent <= fields.__annotations__.keys()
