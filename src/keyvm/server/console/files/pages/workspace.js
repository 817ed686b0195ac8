// One workspace: its state, its actions and its tabs. Only the terminal, the files and the desktop wake it.
import { fill, h, when } from "../dom.js";
import { ask, dangerous, field } from "../forms.js";
import { every } from "../live.js";
import { badge, button, empty, notice, problem, toast } from "../parts.js";
import { go } from "../routing.js";
import { redraw } from "../tables.js";
import { commands } from "./commands.js";
import { desktop } from "./desktop.js";
import { files } from "./files.js";
import * as records from "./records.js";
import { settings } from "./settings.js";
import { terminal } from "./terminal.js";

const TABS = {
  overview: ["Overview", records.overview],
  terminal: ["Terminal", terminal],
  commands: ["Commands", commands],
  files: ["Files", files],
  ports: ["Ports", records.ports],
  desktop: ["Desktop", desktop],
  checkpoints: ["Checkpoints", records.checkpoints],
  network: ["Network", records.network],
  settings: ["Settings", settings],
  agents: ["Agent sessions", records.agents],
};
const WITHOUT_MACHINE = ["overview", "files", "network", "settings", "agents"];

export function stateOf({ mode, observed_state, residency, startup }) {
  if (observed_state !== "running") return badge(observed_state);
  if (startup?.state === "failed") return badge("start_failed");
  return badge(mode === "file_first" ? "ready" : residency === "resident" ? "awake" : residency);
}

const startFailure = ({ message, output_tail }) => [
  notice("bad", h("strong", {}, message), " The workspace runs, so you can look into it."),
  output_tail && h("pre", { tabindex: 0 }, output_tail),
];

function actions({ api, base }, view, path, operate) {
  const [state, hasMachine] = [view.observed_state, view.mode === "processful"];
  const fork = async ({ key }) =>
    go(`${base}/workspaces/${(await api.send("POST", `${path}/fork`, { key })).workspace.id}`);
  const newKey = () =>
    field("The copy's key", "key", {
      required: true,
      value: `${view.workspace_key}-copy`,
      about: "It gets the files, the memory and the running processes.",
    });
  const remove = () => api.operate("DELETE", path).then(() => go(`${base}/workspaces`));
  return [
    hasMachine && state === "running" && view.lifetime !== "session" && button("Suspend", () => operate("suspend")),
    hasMachine && ["suspended", "failed"].includes(state) && button("Resume", () => operate("resume")),
    hasMachine && button("Fork", () => ask("Fork the workspace", newKey(), "Fork", fork)),
    dangerous("Delete", view.workspace_key, "Its files, processes and checkpoints are gone for good.", remove),
  ];
}

export async function workspace(context) {
  const { api, base, signal } = context;
  const [id, tab = "overview"] = context.rest;
  const [path, header, body] = [`/workspaces/${id}`, h(".stack"), h(".stack")];
  const nav = h("nav.tabs", { "aria-label": "Of this workspace" });
  let [view, shown, isWaiting, drawing] = [null, null, false, new AbortController()];

  async function refresh() {
    view = await api.get(path);
    const doing = view.active_operation?.state_reason;
    const state = JSON.stringify([view.observed_state, view.residency, view.failure, view.startup, doing]);
    if (view.deleted_at) showDeleted();
    else if (isWaiting && view.observed_state === "running") await drawTab();
    if (state === shown) return;
    shown = state;
    const title = h(
      "",
      {},
      h("a", { href: `${base}/workspaces` }, "Workspaces"),
      h(".row", {}, h("h1", {}, view.workspace_key), stateOf(view)),
    );
    redraw(
      header,
      h("header.row.spread", {}, title, h(".row", {}, !view.deleted_at && actions(context, view, path, operate))),
      doing && notice("cool", doing.replaceAll("_", " ")),
      view.failure && problem({ message: view.failure.message, hint: view.failure.details.hint }),
      !view.deleted_at && view.startup?.state === "failed" && startFailure(view.startup),
    );
  }

  function showDeleted() {
    drawing.abort();
    const about = ["That was ", when(view.deleted_at), ". Its key would open a new one."];
    fill(body, empty("workspaces", "It was deleted", about));
    nav.hidden = true;
  }

  function complain(error) {
    if (shown) header.append(problem(error));
    shown = null;
  }

  async function operate(verb) {
    const operation = await api.operate("POST", `${path}/${verb}`);
    if (operation?.result?.notice) toast(notice("warn", operation.result.notice));
    await refresh();
  }

  function fail(error) {
    drawing.abort();
    if (view.deleted_at) return;
    isWaiting = ["workspace_not_running", "workspace_busy"].includes(error.code);
    const resume = button("Resume it", () => operate("resume"), "primary");
    const asleep = empty("workspaces", "It is not running", "Its files, memory and processes are kept.", resume);
    fill(body, isWaiting ? asleep : [problem(error), h("", {}, button("Try again", drawTab))]);
  }

  async function drawTab() {
    isWaiting = false;
    drawing.abort();
    const ofTab = AbortSignal.any([signal, (drawing = new AbortController()).signal]);
    const draw = (Object.hasOwn(TABS, tab) ? TABS[tab] : TABS.overview)[1];
    const given = { ...context, view, path, fail, signal: ofTab };
    await draw(given).then((content) => ofTab.aborted || fill(body, content), fail);
  }

  await refresh();
  if (!view.deleted_at) await drawTab();
  document.title = `${view.workspace_key} · keyvm`;
  every(3000, signal, () => refresh().catch(complain));
  const tabs = Object.entries(TABS).filter(([name]) => view.mode === "processful" || WITHOUT_MACHINE.includes(name));
  const link = ([name, [label]]) =>
    h("a", { href: `${base}${path}/${name}`, "aria-current": name === tab && "page" }, label);
  return [header, fill(nav, tabs.map(link)), body];
}
