import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("quick-start.md", r"hello\n\d+ sleep"),
        ("lifecycle.md", "Rolled back.*\nfirst draft\n"),
        ("mounts.md", "\nfrom the host\n"),
        ("api.md", r"uid=1000\(user\)"),
        ("ports.md", "\nhello\n"),
        ("sizes.md", "3072 MiB now"),
        *(
            pytest.param(page, printed, marks=pytest.mark.heavy)
            for page, printed in (
                ("volumes.md", "\nshared\n"),
                ("file-first.md", r"deleted +/home/user/a.txt\n.*\n.*\n.*\n3 .* restore 1"),
                ("storage.md", "RECLAIMABLE(.*\n)+Freed(.*\n)+draft\nBacked up"),
            )
        ),
    ],
)
def test_the_shell_example_runs(daemon, tmp_path, page, printed):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    env = daemon.env | {"PATH": f"{Path(sys.executable).parent}:{daemon.env['PATH']}"}
    output = subprocess.check_output(
        ["bash", "-ec", script], env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True
    )
    assert re.search(printed, output)


def test_the_chart_shows_the_tables_figures():
    assert (
        runpy.run_path(str(ROOT / "bench/chart.py"))["draw"]() == (ROOT / "docs/performance.svg").read_text()
    )


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = set((ROOT / "docs").glob("*.md"))

    def links(page):
        return {
            (page.parent / target).resolve() for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
        }

    assert pages <= links(ROOT / "README.md")
    assert [
        target for page in (*pages, ROOT / "README.md") for target in links(page) if not target.exists()
    ] == []


def test_every_source_file_that_the_architecture_names_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    # The folders in this section are those of a home.
    stored = re.search(r"^## On disk$.*?(?=^## )", page, re.DOTALL | re.MULTILINE)[0]
    files = re.findall(r"`([\w/]+\.py)`", page)
    folders = re.findall(r"`([\w/]+/)`", page.replace(stored, ""))
    assert "workspaces/controller.py" in files
    missing = [
        name
        for name in (*files, *folders)
        if not any((root / name).exists() for root in (ROOT / "src/keyvm", ROOT))
    ]
    assert missing == []


def test_the_architecture_states_the_current_database_revision():
    newest = ScriptDirectory(str(ROOT / "src/keyvm/store/migrations")).get_current_head()
    assert f"Alembic revision is **{newest}**" in " ".join(
        (ROOT / "docs/architecture.md").read_text().split()
    )
