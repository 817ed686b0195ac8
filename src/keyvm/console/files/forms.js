// Forms and dialogs.
import { fill, h } from "./dom.js";
import { button, faint, problem, select } from "./parts.js";

export const TOOLS = {
  exec: "Commands",
  files: "Files",
  pty: "Terminals",
  process: "Processes",
  git: "Git",
  browser: "Browser",
  computer: "Desktop",
};
let fields = 0;

export function field(label, name, { about, options, multiline, value, ...attributes } = {}) {
  const id = `field-${++fields}`;
  const control = options
    ? select(label, options, value)
    : multiline
      ? h("textarea", attributes, value)
      : h("input", { autocomplete: "off", value, ...attributes });
  Object.assign(control, { id, name });
  return h(".field", {}, h("label", { for: id }, label), control, about && faint(about));
}

export const checkbox = (label, name, checked, value = "on") =>
  h("label.row", {}, h("input", { type: "checkbox", name, checked, value }), label);

export const toolChoice = () =>
  h(
    "fieldset",
    {},
    h("legend", {}, "Tools that it may use"),
    Object.entries(TOOLS).map(([tool, label]) => checkbox(label, "tools", true, tool)),
  );

// `submit` gets the values by name. What it throws is shown in the form, which keeps what was typed.
export function form(content, label, submit, { kind = "", beside } = {}) {
  const [trouble, send] = [h("", { hidden: true }), h(`button.primary.${kind}`, {}, label)];
  async function onsubmit(event) {
    event.preventDefault();
    if (send.ariaBusy) return;
    const data = new FormData(event.target);
    [send.ariaBusy, trouble.hidden] = ["true", true];
    try {
      await submit({ ...Object.fromEntries(data), tools: data.getAll("tools") });
    } catch (error) {
      fill(trouble, problem(error)).hidden = false;
    }
    send.ariaBusy = null;
  }
  return h("form.stack", { onsubmit }, content, trouble, h("footer.row", {}, beside, send));
}

function modal(title, build) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  document.body.append(
    fill(
      dialog,
      h(
        ".stack",
        {},
        h("h2", {}, title),
        build(() => dialog.close()),
      ),
    ),
  );
  dialog.showModal();
  return dialog;
}

export const show = (title, ...content) =>
  modal(title, (close) => [content, h("footer.row", {}, button("Close", close))]);

export function ask(title, content, label, submit, kind) {
  modal(title, (close) =>
    form(content, label, (values) => submit(values).then(close), { kind, beside: button("Cancel", close) }),
  );
}

// A button for something that cannot be undone.
export const dangerous = (label, thing, about, work) =>
  button(label, () => ask(`${label} ${thing}?`, faint(about), label, work, "danger"), "danger");
