"""Results are valid UTF-8 and bounded, and paging through them loses nothing."""

import pytest
from client.support import eventually
from mcp_servers.workspaces.driver import OnKey

LIMIT = 18 * 1024
OCTOPUS = "\U0001f419"


def test_long_text_is_cut_between_characters_and_can_be_read_in_full(workspace):
    done = workspace.run(r'''python3 -c "print('x'+'\U0001F419'*300000)"''')
    assert workspace.driver.last_size < LIMIT
    head, _, tail = done["stdout"].split("\n", 2)
    assert (set(head), set(tail), done["truncated"]) == ({"x", OCTOPUS}, {OCTOPUS, "\n"}, True)
    assert len((head + tail).encode()) + done["stdout_omitted_bytes"] == 1_200_002

    text, page = head, done
    while page["truncated"]:
        page = workspace.call(
            "exec_read", session_id=done["session_id"], stdout_offset=page["next_stdout_offset"]
        )
        assert workspace.driver.last_size < LIMIT
        text += page["stdout"]
    assert text == "x" + OCTOPUS * 300_000 + "\n"
    assert set(workspace.call("exec_read", session_id=done["session_id"])["stdout"]) == {OCTOPUS, "\n"}


def test_bytes_that_are_not_text_are_replaced_and_explained(workspace):
    done = workspace.run(r"printf 'a\377\000b' | tee $'\377'.bin data")
    assert (done["stdout"], "UTF-8" in done["note"]) == ("a\ufffd\0b", True)
    workspace.run(r"printf 'a\377b' >data")
    read = workspace.call("read_file", path="data")
    assert (read["content"], "UTF-8" in read["note"]) == ("a\ufffdb", True)
    listing = workspace.call("list_files", path=".")
    assert (listing["entries"][-1]["name"], "UTF-8" in listing["note"]) == ("\ufffdFF.bin", True)

    # Each of these bytes takes six in JSON.
    workspace.run("head -c 9000 /dev/zero; head -c 99000 /dev/zero >&2")
    assert workspace.driver.last_size < LIMIT


def test_half_a_character_waits_for_its_rest(workspace):
    command = r"printf 'a\303'; touch half; until test -e go; do sleep .05; done; printf '\251'"
    session_id = workspace.run(command, background=True)["session_id"]
    eventually(lambda: workspace.run("test -e half")["exit_code"] == 0)
    first = workspace.call("exec_read", session_id=session_id, stdout_offset=0)
    workspace.run("touch go")
    rest = workspace.call(
        "exec_read", session_id=session_id, stdout_offset=first["next_stdout_offset"], wait_ms=30_000
    )
    assert (first["stdout"], rest["stdout"]) == ("a", "é")


@pytest.mark.heavy
def test_huge_output_keeps_its_start_and_end_and_reports_the_gap(workspace):
    done = workspace.run("echo FIRST; head -c 1G /dev/zero; echo LAST")
    assert workspace.driver.last_size < LIMIT
    assert (done["exit_code"], done["stdout"][:6], done["stdout"][-5:]) == (0, "FIRST\n", "LAST\n")
    assert done["stdout_omitted_bytes"] + done["stdout"].count("\0") == 1 << 30

    page = workspace.call("exec_read", session_id=done["session_id"], stdout_offset=1 << 29)
    assert page["stdout_offset"] == (1 << 29) + page["stdout_skipped_bytes"]
    assert "no longer kept" in page["note"]


def test_another_server_reads_on_from_the_same_offset(configured, workspace):
    started = workspace.run("for i in $(seq 50); do echo $i; sleep .02; done", background=True)
    read = {"session_id": started["session_id"]}
    first = workspace.call("exec_read", stdout_offset=0, wait_ms=500, **read)
    other = OnKey(configured(), workspace.key)
    rest = other.call("exec_read", stdout_offset=first["next_stdout_offset"], wait_ms=60_000, **read)
    assert (first["stdout"] + rest["stdout"]).split() == [str(number) for number in range(1, 51)]


def test_running_out_of_memory_is_explained(server, key):
    server.call("workspace_open", workspace_key=key, template="minimal", memory_mib=256)
    done = server.call("exec", workspace_key=key, command="tail /dev/zero")
    assert (done["out_of_memory"], "memory_mib" in done["note"]) == (True, True)


def pages(workspace, tool, field, **arguments):
    offset = 0
    while offset is not None:
        page = workspace.call(tool, offset=offset, **arguments)
        assert workspace.driver.last_size < LIMIT
        assert page["truncated"] == ("next_offset" in page)
        offset = page.get("next_offset")
        yield page[field]


def test_files_listings_and_matches_are_paged(workspace):
    content = f'é{OCTOPUS}"\n' * 6000
    workspace.call("write_file", path="long", content=content)
    assert "".join(pages(workspace, "read_file", "content", path="long")) == content
    workspace.call("write_file", path="short", content=f"a{OCTOPUS}é")
    assert list(pages(workspace, "read_file", "content", path="short", length=1)) == ["a", OCTOPUS, "é"]

    workspace.run("mkdir many; cd many; touch {100..399}; seq -f 'line %g' 450 > ../lines")
    names = [
        entry["name"] for page in pages(workspace, "list_files", "entries", path="many") for entry in page
    ]
    assert names == [str(number) for number in range(100, 400)]
    found = pages(workspace, "search_files", "matches", path="lines", pattern="line", max_matches=400)
    assert [match["line"] for page in found for match in page] == list(range(1, 451))
