// A workspace's files. Their content is only ever shown as text or saved.
import { bytes, h, when } from "../dom.js";
import { dangerous, show } from "../forms.js";
import { button, empty, faint, notice, problem, toast } from "../parts.js";
import { listing, table } from "../tables.js";

const PREVIEW_BYTES = 256 * 1024;
const MOST_ENTRIES = 2000;

export async function files({ api, path, view, base }) {
  const folder = new URLSearchParams(location.search).get("path") ?? view.default_cwd;
  const folderLink = (target, label) =>
    h("a", { href: `${base}${path}/files?${new URLSearchParams({ path: target })}` }, label);
  const download = (entry) => api.download(entry.name, `${path}/files`, { path: entry.path });

  async function preview(entry) {
    const text = entry.size
      ? await (await api.request("GET", `${path}/files`, { query: { path: entry.path, length: PREVIEW_BYTES } })).text()
      : "";
    const content = text.includes("\0") ? faint("It is not text.") : h("pre.wide", { tabindex: 0 }, text || "(empty)");
    show(
      entry.name,
      content,
      entry.size > PREVIEW_BYTES && faint(`This is the first ${bytes(PREVIEW_BYTES)} of ${bytes(entry.size)}.`),
    );
  }

  const remove = (entry) =>
    api.send("DELETE", `${path}/files`, undefined, { path: entry.path, recursive: true }).then(rows.reload);
  const columns = {
    Name: (one) =>
      one.type === "directory"
        ? folderLink(one.path, `${one.name}/`)
        : one.type === "file"
          ? button(one.name, () => preview(one), "plain")
          : one.name,
    Size: (one) => (one.type === "file" ? bytes(one.size) : one.type),
    Mode: (one) => h("code", {}, one.mode),
    Changed: (one) => when(one.modified_at),
    Actions: (one) => [
      one.type === "file" && button("Download", () => download(one)),
      dangerous("Delete", one.name, "It is gone for good, with all that is in it.", () => remove(one)),
    ],
  };
  let isCut = false;
  const rows = await listing({
    async load() {
      const { entries, truncated } = await api.get(`${path}/files/list`, { path: folder, limit: MOST_ENTRIES });
      isCut = truncated;
      return { data: entries.sort((a, b) => (b.type === "directory") - (a.type === "directory")) };
    },
    draw: (entries) => [
      table(columns, entries),
      isCut && notice("warn", `These are the first ${MOST_ENTRIES} entries.`),
    ],
    empty: () => empty("volumes", "This folder is empty", "Upload a file, or let an agent write one."),
  });

  async function upload() {
    for (const file of picker.files) {
      await api.send("PUT", `${path}/files`, file, { path: `${folder}/${file.name}` }).then(
        () => toast(`Uploaded ${file.name}`),
        (error) => toast(problem(error)),
      );
    }
    picker.value = "";
    await rows.restart();
  }
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: upload });
  const parts = folder.split("/").filter(Boolean);
  const trail = parts.map((name, at) => [at > 0 && "/", folderLink(`/${parts.slice(0, at + 1).join("/")}`, name)]);
  return [
    h(
      ".row.spread",
      {},
      h("nav.row", { "aria-label": "Folder" }, folderLink("/", "/"), trail),
      button("Upload", () => picker.click()),
    ),
    picker,
    rows,
  ];
}
