"""The tool that runs Python on a kernel."""

from typing import Any

from keyvm.client import AsyncWorkspace
from keyvm.mcp import output, text
from keyvm.mcp.call import in_workspace
from keyvm.mcp.results import IMAGES, present
from keyvm.mcp.schema import boolean, integer, string
from keyvm.mcp.tool import Fields, tool
from keyvm.models.code import Cell, CellOutput, Table
from keyvm.models.commands import Excerpt

_MAX_IMAGES = 8
# Models take pictures of up to 5 MB as base64.
_MAX_IMAGE_BYTES = 3 << 20
_SHOWN_ROWS = 30
_SHOWN_COLUMNS = 30
_CELL_CHARACTERS = 100
_TIMED_OUT = "The code reached its time limit and was interrupted. Its variables are kept."


def _as_markdown(table: Table) -> str:
    """pandas' own text leaves out the columns that do not fit a terminal."""

    def line(label: object, cells: list[Any]) -> str:
        shown = (" ".join(str(cell).split())[:_CELL_CHARACTERS] for cell in (label, *cells[:_SHOWN_COLUMNS]))
        return "|".join(cell.replace("|", "\\|") for cell in shown)

    rows = [line(*pair) for pair in zip(table.index[:_SHOWN_ROWS], table.rows, strict=False)]
    sizes = [f"[{len(rows)} of {table.total_rows} rows]"] * (len(rows) < table.total_rows)
    sizes += [f"[the first {_SHOWN_COLUMNS} columns]"] * (len(table.columns) > _SHOWN_COLUMNS)
    return "\n".join([line("", table.columns), *rows, *sizes])


def _in_words(shown: CellOutput) -> str:
    if shown.table:
        return _as_markdown(shown.table)
    forms = (shown.data.get(kind) for kind in ("text/markdown", "text/latex", "text/plain"))
    return next((form for form in forms if isinstance(form, str)), f"[{', '.join(shown.data)}]")


def _fitted(texts: dict[str, str]) -> tuple[dict[str, str], bool]:
    """Share the budget among the texts, each leaving what it does not need to the longer ones."""
    left = text.BUDGET
    fitted = dict(texts)
    for done, name in enumerate(sorted(texts, key=lambda name: len(texts[name]))):
        budget = left // (len(texts) - done)
        head, omitted, tail = output.shorten(Excerpt(head=texts[name].encode(errors="replace")), budget)
        fitted[name] = (
            text.decode(head) + f"\n[{omitted} bytes omitted]\n" * bool(omitted) + text.decode(tail)
        )
        left -= text.cost(head + tail)
    return fitted, fitted != texts


def _describe(cell: Cell) -> Fields:
    images = [image for image in cell.images if len(image[1]) <= _MAX_IMAGE_BYTES][:_MAX_IMAGES]
    others = [one for one in cell.outputs if not one.image]
    texts = {
        "stdout": cell.stdout,
        "stderr": cell.stderr,
        "displayed": "\n\n".join(_in_words(one) for one in others if not one.is_value),
        "value": "".join(_in_words(one) for one in others if one.is_value),
        "traceback": cell.error.traceback if cell.error else "",
    }
    fitted, is_cut = _fitted({name: one for name, one in texts.items() if one})
    notes = [cell.note or _TIMED_OUT * (cell.state == "timed_out")]
    if omitted := cell.omitted_outputs + len(cell.images) - len(images):
        notes.append(
            f"{omitted} pictures or other outputs were too many or too large. Save them, and use read_file."
        )
    return present(
        state=cell.state,
        **fitted,
        error=cell.error and f"{cell.error.name}: {cell.error.message}"[:500],
        new_kernel=cell.new_kernel or None,
        truncated=is_cut or None,
        note=" ".join(notes).strip() or None,
        notices=cell.notices or None,
    ) | {IMAGES: images}


@tool(
    "run_code",
    "destroys",
    open_world=True,
    permission="exec",
    required={"code": string("Python. %pip install and other IPython magics work.", 0, 1_000_000)},
    optional={
        "context": string(
            "A name for a separate set of variables.", longest=48, pattern="^[A-Za-z0-9][A-Za-z0-9._-]*$"
        ),
        "restart": boolean("Drop the context's variables first."),
        "timeout_ms": integer("Interrupt the code after this long, keeping its variables.", 1000, 86_400_000),
    },
)
@in_workspace
async def run_code(
    workspace: AsyncWorkspace, *, code: str, timeout_ms: int = 86_400_000, **options: Any
) -> Fields:
    """Run Python in a Jupyter kernel, whose variables last between calls. You get its output, the last
    expression's value, tables, and charts as images. The default template has pandas, NumPy and matplotlib.
    """
    return _describe(await workspace.code.run(code, timeout=timeout_ms / 1000, **options))
