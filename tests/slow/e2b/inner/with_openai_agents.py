import asyncio
from importlib.metadata import version

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing.model import ScriptedModel, assistant_message, function_call
from e2b import Sandbox


def test_an_agent_completes_a_task():
    command = {"cmd": "python3 -c \"print('total', sum(map(int, open('numbers.txt'))))\""}
    model = ScriptedModel(
        [[function_call("exec_command", command, call_id="1")], [assistant_message("done")]]
    )
    manifest = Manifest(entries={"numbers.txt": File(content=b"20\n22\n")})
    agent = SandboxAgent(name="adder", model=model, default_manifest=manifest, capabilities=[Shell()])
    sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type="e2b"))
    result = asyncio.run(
        Runner.run(agent, "Add.", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True))
    )
    assert result.final_output == "done"
    assert "total 42" in str(result.to_input_list())


def test_the_older_sdk():
    assert version("e2b") == "2.31.0"
    with Sandbox.create(metadata={"sdk": "older"}, allow_internet_access=False) as sandbox:
        sandbox.files.write("a/b", "text")
        sandbox.pause()
        again = Sandbox.connect(sandbox.sandbox_id)
        assert (again.commands.run("cat a/b").stdout, again.files.list("a")[0].name) == ("text", "b")
        assert again.get_info().metadata == {"sdk": "older"}
        assert sandbox.sandbox_id in [one.sandbox_id for one in Sandbox.list().next_items()]
