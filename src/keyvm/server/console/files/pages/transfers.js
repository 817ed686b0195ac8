// Uploads and downloads of the Files tab, with their progress.
import { bytes, fill, h } from "../dom.js";
import { ask } from "../forms.js";
import { faint, problem, toast } from "../parts.js";

const nameOf = (file) => file.webkitRelativePath || file.name;

export function transfers({ api, path }, folder, reload) {
  const status = h(".stack", { hidden: true });
  const inFolder = (name) => `${folder.replace(/\/$/, "")}/${name}`;

  // `work` gets a function to call with the bytes that are done. A folder's total is not known beforehand.
  async function withProgress(label, total, work) {
    const [bar, text] = [h("progress", { max: total || null, "aria-label": label }), h("span", {}, label)];
    const line = h(".row", {}, bar, text);
    status.append(line);
    status.hidden = false;
    try {
      await work((done) => {
        if (total) bar.value = done;
        fill(text, `${label}: ${bytes(done)}`, total > 0 && ` of ${bytes(total)}`);
      });
    } finally {
      line.remove();
      status.hidden = !status.children.length;
    }
  }

  async function send(files) {
    const total = files.reduce((sum, file) => sum + file.size, 0);
    const what = files.length === 1 ? nameOf(files[0]) : `${files.length} files`;
    await withProgress(`Uploading ${what}`, total, async (report) => {
      let done = 0;
      for (const file of files) {
        const query = { path: inFolder(nameOf(file)), create_parents: true };
        await api.upload(`${path}/files`, query, file, (sent) => report(done + sent));
        done += file.size;
      }
    }).finally(reload);
    toast(`Uploaded ${what}`);
  }

  async function inTheWay(name) {
    try {
      const { type, link_target } = await api.get(`${path}/files/stat`, { path: inFolder(name) });
      if (link_target) return `${name} is a link, and what it points to is replaced: ${link_target}`;
      return type === "directory" ? `${name}/ exists, and its files of the same names are replaced` : name;
    } catch (error) {
      if (error.code !== "not_found") throw error;
    }
  }

  async function upload(files) {
    const names = new Set(files.map((file) => nameOf(file).split("/")[0]));
    const existing = (await Promise.all([...names].map(inTheWay))).filter(Boolean);
    if (!existing.length) return send(files);
    const listed = h("ul", {}, ...existing.map((text) => h("li", {}, text)));
    const replace = async () => void send(files).catch((error) => toast(problem(error)));
    ask(
      "Replace what is there?",
      [listed, faint("What they hold now is gone for good.")],
      "Replace",
      replace,
      "danger",
    );
  }

  function picker(attributes) {
    function onchange({ target }) {
      const files = [...target.files];
      target.value = "";
      if (files.length) upload(files).catch((error) => toast(problem(error)));
    }
    return h("input", { type: "file", hidden: true, onchange, ...attributes });
  }

  function download({ name, path: source, size, type }, isFolder) {
    const [saved, route] = isFolder ? [`${name}.tar`, "/files/archive"] : [name, "/files"];
    return withProgress(`Downloading ${saved}`, type === "file" ? size : 0, (report) =>
      api.download(saved, path + route, { path: source }, report),
    );
  }

  return { status, download, ofFiles: picker({ multiple: true }), ofFolder: picker({ webkitdirectory: true }) };
}
