import asyncio
import base64

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(envs={"OF_SANDBOX": "1"}) as sandbox:
        yield sandbox


def test_values_streams_errors_tables_and_charts(sandbox):
    done = sandbox.run_code("import time\nx = 41\nprint('a', flush=True); time.sleep(.5); print('b'); x + 1")
    assert (done.text, done.logs.stdout, done.execution_count) == ("42", ["a\n", "b\n"], 1)
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0].data == {"a": [1, 2]}
    chart = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").results[0]
    assert base64.b64decode(chart.png).startswith(b"\x89PNG")


def test_variables_last_for_one_cell_and_a_timeout_interrupts(sandbox):
    code = "import os; os.environ['OF_SANDBOX'], os.environ.get('ONCE')"
    assert sandbox.run_code(code, envs={"ONCE": "2"}).text == "('1', '2')"
    assert sandbox.run_code(code).text == "('1', None)"
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("kept = 1\nwhile True: pass", timeout=2)
    assert sandbox.run_code("kept").text == "1"
    with pytest.raises(e2b.SandboxException, match="language r is not supported"):
        sandbox.run_code("1", language="r")


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "'/tmp'"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    assert [one.id for one in sandbox.list_code_contexts()] == ["default", context.id]
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_variables_last_through_a_pause(sandbox):
    async def resume():
        return (await (await AsyncSandbox.connect(sandbox.sandbox_id)).run_code("before")).text

    sandbox.run_code("before = 7")
    sandbox.pause()
    assert asyncio.run(resume()) == "7"
