import pytest
from features.teams.people import running
from features.teams.provider import openid_provider
from slow.console.browsing import open_browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as opened:
        yield opened


@pytest.fixture(scope="session")
def provider():
    with openid_provider() as serving:
        yield serving


@pytest.fixture(scope="session")
def server(tmp_path_factory, provider):
    with running(tmp_path_factory.mktemp("home"), **provider.settings) as started:
        yield started


@pytest.fixture
def page(browser, server):
    """Fails on a script's error, a breach of the page's policy, and a request that leaves this host."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 800}, base_url=server.url), []
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "console",
        lambda line: line.type == "error" and "Failed to load" not in line.text and faults.append(line.text),
    )
    page.on("request", lambda sent: "http://127.0.0.1:" not in sent.url and faults.append(sent.url))
    yield page
    context.close()
    assert faults == []
