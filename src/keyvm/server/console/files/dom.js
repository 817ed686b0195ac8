// Making elements and words. Whatever is not an element becomes text, so nobody's text can become markup.

export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const ICONS = {
  setup: "M13 3 5 13h6l-1 8 9-11h-6z",
  workspaces: "M3 5h18v14H3zM7 10l3 2-3 2m6 1h4",
  templates: "m12 3 9 5-9 5-9-5zM3 12l9 5 9-5M3 16l9 5 9-5",
  volumes: "M4 6c0-4 16-4 16 0s-16 4-16 0v12c0 4 16 4 16 0V6M4 12c0 4 16 4 16 0",
  secrets: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  keys: "M11 12a4 4 0 1 1-8 0 4 4 0 0 1 8 0h10v4m-4-4v3",
  "needs-you": "M6 16v-5a6 6 0 0 1 12 0v5l2 2H4zm4 5h4",
  policy: "m12 3 8 3c0 8-2 12-8 15-6-3-8-7-8-15zm-3 9 2 2 4-5",
  logins: "M14 4h6v16h-6M3 12h12m-4-4 4 4-4 4",
  "agent-accounts": "M4 8h15m-4-4 4 4-4 4m5 4H5m4-4-4 4 4 4",
  members: "M13 8a4 4 0 1 1-8 0 4 4 0 0 1 8 0M2 21c0-8 14-8 14 0m0-16c4 1 4 5 0 6m3 5c2 1 3 3 3 5",
  usage: "M4 20V12m5 8V5m6 15v-9m5 9V8",
  audit: "M6 3h12v18H6zM9 8h6m-6 4h6m-6 4h4",
  settings: "M4 7h9m4 0h3M4 17h3m4 0h9M15 4v6M9 14v6",
  inbox: "M3 13l3-8h12l3 8v6H3zh5l1 3h6l1-3h5",
  organizations: "M5 21V4h9v17m0-11h5v11M3 21h18M8 8h3m-3 4h3m-3 4h3",
  account: "M16 8a4 4 0 1 1-8 0 4 4 0 0 1 8 0M4 21c0-8 16-8 16 0",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon");
  path.setAttribute("d", ICONS[name]);
  return fill(svg, path);
}

const UNITS = { year: 31_536_000, month: 2_592_000, day: 86_400, hour: 3600, minute: 60 };
const relative = new Intl.RelativeTimeFormat("en");

export function when(moment) {
  if (!moment) return "–";
  const seconds = (new Date(moment) - Date.now()) / 1000;
  const [unit, size] = Object.entries(UNITS).find(([, size]) => Math.abs(seconds) >= size) ?? [];
  const text = unit ? relative.format(Math.round(seconds / size), unit) : "just now";
  return h("time", { datetime: moment, title: new Date(moment).toLocaleString() }, text);
}

export const number = (value) =>
  value && value < 0.001 ? "< 0.001" : value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 3 : 1 });
export const dollars = (cents) => (cents / 100).toLocaleString("en", { style: "currency", currency: "USD" });
export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const list = (text) => text.split(/[\s,]+/).filter(Boolean);

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const COLOURS = /\x1b\[[0-9;?]*[A-Za-z]/g;

// Output that grows. `add` takes base64, and returns how many bytes that was.
export function logView(label) {
  const [log, decoder] = [h("pre", { tabindex: 0, role: "log", "aria-label": label }), new TextDecoder()];
  function add(encoded) {
    const followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    const data = Uint8Array.from(atob(encoded), (one) => one.charCodeAt(0));
    if (data.length) log.append(decoder.decode(data, { stream: true }).replace(COLOURS, ""));
    if (followsEnd) log.scrollTop = log.scrollHeight;
    return data.length;
  }
  return Object.assign(log, { add });
}
