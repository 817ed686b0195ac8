import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def destroy(backend):
    await (await backend.get_sandbox()).kill()


class TestBackend(WorkspaceBackendSuite):
    @pytest.fixture
    async def backend(self):
        yield (backend := E2BSandboxBackend())
        await destroy(backend)

    @pytest.fixture
    def filesystem_honors_shell_permissions(self):
        """The adapter's manual says that E2B's file service runs as root, as keyvm's does."""
        return False

    @pytest.fixture
    def fresh_backend(self):
        return E2BSandboxBackend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return destroy
