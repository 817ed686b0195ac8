// Forms and dialogs.
import { fill, h } from "./dom.js";
import { issueText } from "./messages.js";
import { button, faint, notice, problem, select, toast } from "./parts.js";

let fields = 0;

// `fills` is the API's name for the value, if that is not `name`, and `scale` is how many of its units make one here.
// `title` says what a valid value looks like.
export function field(label, name, { about, options, multiline, value, fills = name, scale, ...attributes } = {}) {
  const id = `field-${++fields}`;
  const control = options
    ? select(label, options, value)
    : multiline
      ? h("textarea", attributes, value)
      : h("input", { autocomplete: "off", value, ...attributes });
  Object.assign(control, { id, name, fills, scale });
  return h(".field", {}, h("label", { for: id }, label), control, about && faint(about));
}

export const checkbox = (label, name, checked) =>
  h("label.row", {}, h("input", { type: "checkbox", name, checked }), label);

// What follows the colon, in the names of the ticked boxes that are called `group:…`.
export const ticked = (values, group) =>
  Object.keys(values).flatMap((name) => (name.startsWith(`${group}:`) ? name.slice(group.length + 1) : []));

// Spaces around a name are a slip. In a password or a longer text they may be meant.
const valuesOf = (form) =>
  Object.fromEntries(
    [...new FormData(form)].map(([name, value]) => [name, form.elements[name].type === "text" ? value.trim() : value]),
  );

// Puts an error beside the fields that it is about, and says whether all of it found a place.
function markFields(form, error) {
  const controlOf = (names) => [...form.elements].findLast((one) => names.includes(one.fills));
  const marks = error.issues?.length
    ? error.issues.map(({ names, message }) => {
        const control = controlOf(names);
        return [control, issueText(message, { rule: control?.title, scale: control?.scale })];
      })
    : [[controlOf(error.field?.split(".") ?? []), [error.message, error.hint].join(" ")]];
  if (!marks.every(([control]) => control)) return false;
  for (const [control, text] of new Map(marks.reverse())) {
    control.after(h("p.mistake", { id: `${control.id}-mistake`, role: "alert" }, text));
    control.ariaInvalid = "true";
    control.setAttribute("aria-describedby", `${control.id}-mistake`);
    control.closest("details")?.setAttribute("open", "");
    control.focus();
  }
  return true;
}

function unmarkFields(form) {
  for (const mark of form.querySelectorAll(".mistake")) mark.remove();
  for (const control of form.querySelectorAll("[aria-invalid]"))
    for (const name of ["aria-invalid", "aria-describedby"]) control.removeAttribute(name);
}

// `submit` gets the values by name. What it throws is shown in the form, which keeps what was typed.
export function form(content, label, submit, { kind = "", beside } = {}) {
  const [trouble, send] = [h("", { hidden: true }), h(`button.primary.${kind}`, {}, label)];
  async function onsubmit(event) {
    event.preventDefault();
    if (send.ariaBusy) return;
    [send.ariaBusy, trouble.hidden] = ["true", true];
    unmarkFields(element);
    try {
      await submit(valuesOf(element));
    } catch (error) {
      if (!element.isConnected) toast(problem(error));
      else if (!markFields(element, error)) fill(trouble, problem(error)).hidden = false;
    }
    send.ariaBusy = null;
  }
  const element = h("form.stack", { onsubmit }, content, trouble, h("footer.row", {}, beside, send));
  return element;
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
  const note = h("", { hidden: true, role: "status" });
  const say = (text) => (fill(note, text && notice("cool", text)).hidden = !text);
  let hasText = false;
  const dialog = modal(title, (close) => {
    const cancel = button("Cancel", close);
    // The server goes on with a request that it has taken, so the button must not promise to stop it.
    async function run(values) {
      fill(cancel, "Close");
      say(null);
      const slow = setTimeout(() => say("This has begun, and goes on if you close the dialog."), 500);
      try {
        await submit(values);
        close();
      } finally {
        clearTimeout(slow);
        fill(cancel, "Cancel");
        say(null);
      }
    }
    return form([content, note], label, run, { kind, beside: cancel });
  });
  dialog.addEventListener(
    "input",
    ({ target }) => (hasText ||= target.matches("textarea, input:not([type=checkbox])")),
  );
  dialog.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !hasText) return;
    event.preventDefault();
    say("Press Cancel to discard what you typed.");
  });
}

// For what takes much with it. `work` gets the name as it was typed.
export function confirmByName(name, about, work) {
  const typed = field(`Type “${name}” to confirm`, "confirm_name", { required: true });
  ask(`Delete ${name}?`, [notice("warn", about), typed], "Delete", (values) => work(values.confirm_name), "danger");
}

// A button for something that cannot be undone.
export const dangerous = (label, thing, about, work) =>
  button(label, () => ask(`${label} ${thing}?`, faint(about), label, work, "danger"), "danger");
