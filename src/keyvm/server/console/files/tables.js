// Tables, and lists that come a page at a time.
import { fill, h } from "./dom.js";
import { every } from "./live.js";
import { button, problem } from "./parts.js";

const PAGE = 25;
const LIVE_MILLISECONDS = 3000;

// `columns` maps each heading to a function of a row. The one named Actions shows no heading.
export function table(columns, rows) {
  const head = Object.keys(columns).map((name) =>
    h("th", { scope: "col" }, name === "Actions" ? h("span.unseen", {}, name) : name),
  );
  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) =>
      h(name === "Actions" ? "td.actions" : "td", { "data-label": name }, h("", {}, cell(row))),
    );
  return h(
    ".card.table",
    {},
    h(
      "table",
      {},
      h("thead", {}, h("tr", {}, head)),
      h(
        "tbody",
        {},
        rows.map((row) => h("tr", {}, cells(row))),
      ),
    ),
  );
}

// Redraws a part, and leaves the keyboard and the scrolling where they were.
export function redraw(element, ...content) {
  const controls = () => [...element.querySelectorAll("a, button, select")];
  const [focused, scrolled] = [document.activeElement, element.querySelector(".table")?.scrollLeft];
  const place = controls().indexOf(focused);
  fill(element, content);
  if (place >= 0)
    (controls().find((one) => one.href && one.href === focused.href) ?? controls()[place])?.focus({
      preventScroll: true,
    });
  element.querySelector(".table")?.scrollTo(scrolled, 0);
}

// `load` gets a limit and a cursor. With `live`, a signal, the list follows the server until that aborts.
export async function listing({ load, columns, draw = (rows) => table(columns, rows), empty, live, limit = PAGE }) {
  const element = h(".stack");
  let [cursors, shown, latest] = [[null], null, 0];

  async function reload() {
    const turn = ++latest;
    const page = await load({ limit, cursor: cursors.at(-1) });
    // The minute is in it so that "5 minutes ago" stays true.
    const state = JSON.stringify([page, cursors, new Date().getMinutes()]);
    if (turn !== latest || state === shown) return;
    if (!page.data.length && cursors.length > 1) return go(cursors.slice(0, -1));
    shown = state;
    const previous = cursors.length > 1 && button("Previous", () => go(cursors.slice(0, -1)));
    const next = page.next_cursor && button("Next", () => go([...cursors, page.next_cursor]));
    redraw(element, page.data.length ? draw(page.data) : empty(), (previous || next) && h(".row", {}, previous, next));
  }

  function go(path) {
    cursors = path;
    return reload();
  }

  function complain(error) {
    if (shown) element.prepend(problem(error));
    shown = null;
  }

  await reload();
  if (live) every(LIVE_MILLISECONDS, live, () => reload().catch(complain));
  function restart() {
    shown &&= "stale";
    return go([null]).catch(complain);
  }
  return Object.assign(element, { reload, restart });
}
