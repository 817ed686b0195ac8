// Watching the workspace's screen. Using it happens in the viewer, which has an origin of its own.
import { Refusal } from "../api.js";
import { fill, h } from "../dom.js";
import { dangerous } from "../forms.js";
import { button, empty, faint, section, toast } from "../parts.js";
import { showLink } from "./records.js";

export async function desktop({ api, path, view, signal, fail }) {
  const area = h(".stack");

  async function takeControl() {
    const viewer = await api.send("POST", `${path}/computer/stream`, { interactive: true });
    await api.send("PUT", `${path}/ports/${viewer.port}`);
    await showLink(api, path, viewer.port, "Use the desktop", `${viewer.path}?control`);
  }

  async function giveBack() {
    await api.send("DELETE", `${path}/computer/stream`);
    toast("The viewers are closed, and agents may act again");
  }

  function stopped() {
    const about = view.computer_use.enabled
      ? "An agent's first action starts it too."
      : "Starting it turns computer use on, for agents too.";
    const action = button("Start the desktop", start, "primary");
    return fill(area, empty("workspaces", "The desktop is not running", about, action));
  }

  function watch() {
    const screen = h("img.screen", { alt: "The workspace's screen" });
    const socket = api.socket(`${path}/computer/frames`, {}, signal);
    let refusal = new Error("The view has ended.");
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") {
        const event = JSON.parse(data);
        if (event.type === "error") refusal = new Refusal(event.error.error);
        return;
      }
      URL.revokeObjectURL(screen.src);
      screen.src = URL.createObjectURL(new Blob([data], { type: "image/jpeg" }));
    };
    socket.onclose = () => {
      URL.revokeObjectURL(screen.src);
      if (!signal.aborted) fail(refusal);
    };
    const stop = dangerous("Stop", "the desktop", "Its windows close, and what is not saved in them is lost.", () => {
      socket.onclose = null;
      socket.close();
      return api.send("DELETE", `${path}/computer`).then(stopped, fail);
    });
    return fill(
      area,
      section("Live view", button("Take control", takeControl), button("Give control back", giveBack), stop),
      faint("While the link of Take control is open, agents can look but not click or type."),
      screen,
    );
  }

  // At its first use the desktop is installed, and each answer meanwhile says how far that is.
  async function launch() {
    while (!signal.aborted) {
      try {
        await api.send("POST", `${path}/computer`, {});
        return watch();
      } catch (error) {
        if (error.reason !== "installing") return fail(error);
        fill(
          area,
          empty("workspaces", "Installing the desktop", `This is needed only once: ${error.details.progress}.`),
        );
      }
    }
  }

  async function start() {
    if (!view.computer_use.enabled) await api.send("PUT", `${path}/computer-use`, { enabled: true });
    await launch();
  }

  async function isRunning() {
    try {
      return (await api.get(`${path}/computer`)).running;
    } catch (error) {
      if (error.reason !== "installing") throw error;
      return false;
    }
  }

  if (!view.computer_use.available)
    return empty(
      "workspaces",
      "Its template has no desktop",
      "The template python-node-browser has one, and so do those built on it.",
    );
  return view.computer_use.enabled && (await isRunning()) ? watch() : stopped();
}
