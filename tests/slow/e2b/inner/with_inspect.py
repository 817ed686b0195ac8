import pytest
from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment

AS_ROOT = "The adapter reads and writes files as root."
NO_USER = "The adapter's file methods have no argument `user`."
OF_THE_ADAPTER = {
    "test_read_file_not_allowed": AS_ROOT,
    "test_write_text_file_without_permissions": AS_ROOT,
    "test_write_binary_file_without_permissions": AS_ROOT,
    "test_read_file_as_user": NO_USER,
    "test_write_file_as_user": NO_USER,
    "test_exec_permission_error": "The adapter never raises PermissionError.",
    "test_exec_as_nonexistent_user": "The adapter lets the SDK's exception for an unknown user through.",
    "test_exec_large_command": "The adapter joins all arguments into one, too long for Linux.",
    "test_exec_timeout_not_raised_on_fast_signal_death": "The adapter passes on a signal's code, -1.",
}
CHECKS = [
    pytest.param(
        name,
        marks=pytest.mark.xfail(name in OF_THE_ADAPTER, reason=OF_THE_ADAPTER.get(name, ""), strict=True),
    )
    for name in vars(self_check)
    if name.startswith("test_")
]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def environment():
    await E2BSandboxEnvironment.task_init("check", None)
    environments = await E2BSandboxEnvironment.sample_init("check", None, {})
    yield environments["default"]
    await E2BSandboxEnvironment.sample_cleanup("check", None, environments, False)


@pytest.mark.anyio
@pytest.mark.parametrize("name", CHECKS)
async def test_check(environment, name):
    await getattr(self_check, name)(environment)
