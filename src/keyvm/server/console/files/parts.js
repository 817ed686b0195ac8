// The small parts that pages are made of.
import { fill, h, icon, words } from "./dom.js";

const TONES = {
  good: ["awake", "succeeded", "success", "published", "active", "ready", "built", "on", "done"],
  cool: ["frozen", "hibernated", "cached", "idea", "praise"],
  warn: [
    "creating",
    "starting",
    "suspending",
    "resuming",
    "restoring",
    "forking",
    "deleting",
    "queued",
    "capacity_pending",
    "running",
    "building",
    "testing",
    "publishing",
    "paused",
    "confusing",
    "missing",
    "asked_a_person",
  ],
  bad: ["failed", "failure", "denied", "bug", "blocked", "start_failed", "failed_to_start", "lost"],
};

export const badge = (state) =>
  h(`span.badge.${Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? ""}`, {}, words(state));
export const chips = (texts) => (texts.length ? texts.map((text) => h("span.chip", { title: text }, text)) : "–");
export const faint = (...text) => h("p.faint", {}, text);
export const notice = (tone, ...content) => h(`.notice.${tone}`, { role: tone === "bad" && "alert" }, content);
export const problem = (error) => notice("bad", h("strong", {}, error.message), " ", error.hint);
export const card = (title, ...content) => h("section.card.stack", {}, h("h2", {}, title), content);
export const section = (title, ...actions) => h(".row.spread", {}, h("h2", {}, title), h(".row", {}, actions));

export const brand = () =>
  h(".brand", {}, h("img", { src: "/console/files/logo.svg", alt: "", width: 26, height: 26 }), "keyvm");
// A page outside the frame.
export const door = (title, ...content) =>
  h("main.door.stack", {}, brand(), h(".card.stack", {}, h("h1", {}, title), content));

export const heading = (title, about, ...actions) =>
  h("header.row.spread", {}, h("", {}, h("h1", {}, title), about && faint(about)), h(".row", {}, actions));

export const empty = (picture, title, about, action) =>
  h(".card.empty", {}, icon(picture), h("h2", {}, title), faint(about), action);

export const facts = (pairs) =>
  h(
    "dl.card.facts",
    {},
    Object.entries(pairs).map(([name, value]) => h("", {}, h("dt", {}, name), h("dd", {}, value))),
  );

export function toast(content) {
  const shown = typeof content === "string" ? notice("good", content) : content;
  document.getElementById("toasts").append(shown);
  setTimeout(() => shown.remove(), shown.matches(".bad, .warn") ? 10_000 : 3000);
}

// It ignores clicks while its work goes on, and shows what went wrong.
export function button(label, work, kind = "") {
  async function onclick() {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      toast(problem(error));
    }
    element.ariaBusy = null;
  }
  const element = h(`button.${kind}`, { type: "button", onclick }, label);
  return element;
}

export function snippet(text) {
  const content = h("pre", { tabindex: 0 }, text);
  async function copy() {
    getSelection().selectAllChildren(content);
    // Without HTTPS there is no clipboard, and the text stays selected.
    if (navigator.clipboard) await navigator.clipboard.writeText(text).then(() => toast("Copied"));
  }
  return h(".snippet", {}, content, button("Copy", copy));
}

export function select(label, options, chosen, onchange) {
  const items = Object.entries(options).map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return h("select", { "aria-label": label, onchange: (event) => onchange?.(event.target.value) }, items);
}

// Buttons of which one is pressed, above what it stands for.
export function switcher(views) {
  const [bar, body] = [h(".tabs"), h(".stack")];
  function show(name) {
    for (const one of bar.children) one.ariaPressed = one.textContent === name;
    fill(body, views[name]);
  }
  fill(
    bar,
    Object.keys(views).map((name) => h("button", { type: "button", onclick: () => show(name) }, name)),
  );
  show(Object.keys(views)[0]);
  return [bar, body];
}
