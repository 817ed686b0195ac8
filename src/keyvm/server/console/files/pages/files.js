// A workspace's files. Their content is only ever shown as text or saved.
import { bytes, h, when } from "../dom.js";
import { dangerous, show } from "../forms.js";
import { button, chips, empty, faint, notice } from "../parts.js";
import { listing, table } from "../tables.js";
import { transfers } from "./transfers.js";

const PREVIEW_BYTES = 256 * 1024;
const MOST_ENTRIES = 2000;

const kindOf = (entry) => entry.link_target_type ?? entry.type;
const isFolder = (entry) => kindOf(entry) === "directory";
const isWithin = (inner, outer) => `${inner}/`.startsWith(`${outer.replace(/\/$/, "")}/`);

const mountsOf = ({ mounts, volumes }) => [
  ...mounts.map((one) => ({ path: one.guest_path, label: `the host's folder ${one.host_path}`, kind: "Host folder" })),
  ...volumes.map((one) => ({ path: one.mount_path, label: `the volume ${one.volume_name}`, kind: "Volume" })),
];

export async function files(context) {
  const { api, path, view, base } = context;
  const folder = new URLSearchParams(location.search).get("path") ?? view.default_cwd;
  const folderLink = (target, label) =>
    h("a", { href: `${base}${path}/files?${new URLSearchParams({ path: target })}` }, label);
  const { status, download, ofFiles, ofFolder } = transfers(context, folder, () => rows.restart());
  const mounts = mountsOf(view);

  async function preview(entry) {
    const query = { path: entry.path, length: PREVIEW_BYTES };
    const content = entry.size ? await (await api.request("GET", `${path}/files`, { query })).blob() : new Blob();
    const text = await content.text();
    show(
      entry.name,
      text.includes("\0") ? faint("It is not text.") : h("pre.wide", { tabindex: 0 }, text || "(empty)"),
      content.size === PREVIEW_BYTES && faint(`This is its first ${bytes(PREVIEW_BYTES)}.`),
    );
  }

  function removal(entry) {
    const reached = mounts.filter((one) => isWithin(entry.path, one.path) || isWithin(one.path, entry.path));
    const about = [
      entry.link_target
        ? "The link goes, and what it points to stays."
        : "It is gone for good, with all that is in it.",
      reached.map((one) => ` That deletes from ${one.label}.`),
    ];
    return dangerous("Delete", entry.name, about, () =>
      api.send("DELETE", `${path}/files`, undefined, { path: entry.path, recursive: true }).then(rows.reload),
    );
  }

  const columns = {
    Name: (one) => [
      isFolder(one)
        ? folderLink(one.path, `${one.name}/`)
        : kindOf(one) === "file"
          ? button(one.name, () => preview(one), "plain")
          : one.name,
      one.link_target && h("span.faint", {}, ` → ${one.link_target}`),
      mounts.filter((mount) => mount.path === one.path).map(({ kind }) => [" ", chips([kind])]),
    ],
    Size: (one) => (one.type === "file" ? bytes(one.size) : "–"),
    Mode: (one) => h("code", {}, one.mode),
    Changed: (one) => when(one.modified_at),
    Actions: (one) => [
      (kindOf(one) === "file" || (isFolder(one) && view.mode === "processful")) &&
        button("Download", () => download(one, isFolder(one))),
      removal(one),
    ],
  };
  let [isCut, isMissing] = [false, false];
  const rows = await listing({
    async load() {
      const found = await api.get(`${path}/files/list`, { path: folder, limit: MOST_ENTRIES }).catch((error) => {
        if (error.code !== "not_found") throw error;
      });
      [isCut, isMissing] = [found?.truncated, !found];
      return { data: found?.entries.sort((a, b) => isFolder(b) - isFolder(a)) ?? [], isMissing };
    },
    draw: (entries) => [
      table(columns, entries),
      isCut && notice("warn", `These are the first ${MOST_ENTRIES} entries.`),
    ],
    empty: () =>
      isMissing
        ? empty(
            "volumes",
            "There is no such folder",
            "It may have been deleted.",
            folderLink(view.default_cwd, "Go home"),
          )
        : empty("volumes", "This folder is empty", "Upload a file, or let an agent write one."),
  });

  const parts = folder.split("/").filter(Boolean);
  const trail = parts.map((name, at) => [at > 0 && "/", folderLink(`/${parts.slice(0, at + 1).join("/")}`, name)]);
  const holder = mounts.findLast((one) => isWithin(folder, one.path));
  return [
    h(
      ".row.spread",
      {},
      h("nav.row", { "aria-label": "Folder" }, folderLink("/", "/"), trail),
      h(
        ".row",
        {},
        // Listing wakes a workspace, so this list does not follow it unasked.
        button("Refresh", rows.reload),
        button("Upload files", () => ofFiles.click()),
        button("Upload a folder", () => ofFolder.click()),
      ),
    ),
    holder && notice("cool", `This is in ${holder.label}. Changes are made there, and no rollback takes them back.`),
    [ofFiles, ofFolder, status],
    rows,
  ];
}
