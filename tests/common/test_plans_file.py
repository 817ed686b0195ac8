"""No mistake in plans.toml lifts the limits."""

import pytest
from client.support import keyvm, refused

from keyvm.features.billing.plans import Plan, load_plans

FREE = "[plans.free]\nconcurrent_workspaces = 1\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no default"),
        ("\ufeff\r\n", "has no default"),
        (f'# default = "free"\n{FREE}', "choosing from: free, unlimited"),
        (f'{FREE}default = "free"', "above the first"),
        (f'Default = "free"\n{FREE}', "lower case"),
        (f'default = ""\n{FREE}', "there is no plan ''"),
        ("default = " + "[" * 5000, "TOML"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_without_a_usable_default_is_refused(tmp_path, text, said):
    (path := tmp_path / "plans.toml").write_text(text)
    with refused("invalid_setting") as caught:
        load_plans(path)
    assert said in f"{caught.value.message} {caught.value.hint}"


def test_only_a_missing_file_or_an_explicit_default_means_unlimited(tmp_path):
    path = tmp_path / "plans.toml"
    assert (plans := load_plans(path)).plans[plans.default] == Plan()
    path.symlink_to(target := tmp_path / "on a disk that is not mounted")
    with refused("invalid_setting"):
        load_plans(path)
    target.write_text(f'default = "unlimited"\n{FREE}')
    assert (load_plans(path).default, load_plans(path).plans["free"].concurrent_workspaces) == (
        "unlimited",
        1,
    )


def test_the_daemon_does_not_start_with_an_empty_file(new_daemon):
    daemon = new_daemon(start=False)
    daemon.home.mkdir()
    (daemon.home / "plans.toml").touch()
    assert b"plans.toml has no default" in keyvm(daemon, "serve", code=1, timeout=60).stderr
