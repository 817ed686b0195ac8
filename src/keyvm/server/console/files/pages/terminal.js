// A workspace's terminals. They go on when the page is left, and this tab finds its own again.
import { Refusal } from "../api.js";
import { fill, h } from "../dom.js";
import { dangerous } from "../forms.js";
import { button, faint, notice, select } from "../parts.js";

const ATTACH_AGAIN = 1012;
const OFFSET_BYTES = 8;
const OURS = "console-";

const running = async ({ api, path }) => (await api.get(`${path}/sessions`)).data.filter((one) => one.is_terminal);

// Closes the console's own shells in which nothing runs, and says whether there were any.
export async function closeIdleShells(context) {
  const { api, path } = context;
  const [terminals, processes] = await Promise.all([running(context), api.get(`${path}/processes`)]);
  const idle = terminals.filter(
    ({ session_id, pid }) => session_id.startsWith(OURS) && !processes.data.some((one) => one.ppid === pid),
  );
  for (const { session_id } of idle) await api.send("DELETE", `${path}/pty/${session_id}`);
  return idle.length > 0;
}

async function openShell({ api, path }) {
  const session_id = `${OURS}${crypto.getRandomValues(new BigUint64Array(1))}`;
  const opened = await api.send("POST", `${path}/pty`, { session_id });
  if (opened.error) throw new Error(opened.error);
  return session_id;
}

// `ended` gets a sentence when the terminal is over, and `fail` an error.
async function screenOf({ api, path, fail }, id, signal, ended) {
  const [{ Terminal }, { FitAddon }] = await Promise.all([
    import("../vendor/xterm.js"),
    import("../vendor/addon-fit.js"),
  ]);
  const fontFamily = getComputedStyle(document.body).getPropertyValue("--mono");
  const screen = new Terminal({
    fontFamily,
    fontSize: 13,
    cursorBlink: true,
    scrollback: 5000,
    minimumContrastRatio: 4.5,
    theme: { background: "#0b0f10" },
  });
  const [fitter, box] = [new FitAddon(), h("")];
  let [socket, oldBytes, replaying, isOver] = [null, 0, 0, false];

  const send = (data) => socket?.readyState === WebSocket.OPEN && socket.send(data);
  const sendSize = () => send(JSON.stringify({ type: "resize", rows: screen.rows, cols: screen.cols }));

  function end(report, what) {
    isOver = true;
    if (!signal.aborted) report(what);
  }

  function receive({ data }) {
    if (typeof data !== "string") {
      const isOld = new DataView(data).getBigUint64(0) < oldBytes;
      replaying += isOld;
      return screen.write(new Uint8Array(data, OFFSET_BYTES), () => (replaying -= isOld));
    }
    const event = JSON.parse(data);
    if (event.type === "error") end(fail, new Refusal(event.error.error));
    if (event.type === "exit")
      end(
        ended,
        `The shell has ended${event.session.exit_code > 0 ? `, with the code ${event.session.exit_code}` : ""}.`,
      );
  }

  // A page is not told why a handshake was refused, so a plain request asks first. The screen is drawn from its
  // start each time, since a rollback may have taken output back.
  async function attach(lost) {
    if (signal.aborted || isOver) return;
    try {
      oldBytes = (await api.get(`${path}/pty/${id}`)).output_size;
    } catch (error) {
      return error.code === "not_found" ? end(ended, "The workspace no longer has this terminal.") : end(fail, error);
    }
    if (lost && lost.code !== ATTACH_AGAIN) return end(fail, new Error("The connection was lost."));
    if (signal.aborted) return;
    screen.reset();
    socket = api.socket(`${path}/pty/${id}/attach`, { output_format: "binary", offset: 0 }, signal);
    Object.assign(socket, { onmessage: receive, onclose: attach, onopen: sendSize });
  }

  screen.loadAddon(fitter);
  // Old output may hold questions to the terminal, which were answered in their time.
  screen.onData((text) => (replaying && text.startsWith("\x1b")) || send(new TextEncoder().encode(text)));
  screen.onResize(sendSize);
  screen.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  // It can be measured only once it is in the page.
  const observer = new ResizeObserver(() => {
    if (!box.clientHeight) return;
    if (!screen.element) {
      screen.open(box);
      screen.focus();
      attach();
    }
    fitter.fit();
  });
  observer.observe(box);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    screen.dispose();
  });
  return h(".terminal-box", {}, box);
}

export async function terminal(context) {
  const { api, path, view } = context;
  const [area, keptAs] = [h(".stack"), `keyvm.terminal.${view.id}`];
  let leaving = new AbortController();

  async function showOne(id) {
    leaving.abort();
    const signal = AbortSignal.any([context.signal, (leaving = new AbortController()).signal]);
    sessionStorage.setItem(keptAs, id);
    const label = ({ session_id, argv }, at) =>
      `${at + 1}: ${session_id.startsWith(OURS) ? "Shell" : `${argv.at(-1).slice(0, 40)} (an agent's)`}`;
    const names = Object.fromEntries((await running(context)).map((one, at) => [one.session_id, label(one, at)]));
    const close = dangerous("Close", "this terminal", "All that runs in it ends.", () =>
      api.send("DELETE", `${path}/pty/${id}`),
    );
    const note = h("", { hidden: true });
    function ended(text) {
      [fill(note, notice("cool", text)).hidden, close.hidden] = [false, true];
    }
    function fail(error) {
      leaving.abort();
      context.fail(error);
    }
    const another = button("New terminal", async () => showOne(await openShell(context)));
    const choice = select("Terminal", names, id, (chosen) => showOne(chosen).catch(fail));
    return fill(
      area,
      h(".row.spread", {}, choice, h(".row", {}, another, close)),
      note,
      await screenOf({ api, path, fail }, id, signal, ended),
      faint("The workspace stays awake while this tab is open. Shift+Tab leaves the terminal."),
    );
  }

  const ours = (await running(context)).map((one) => one.session_id);
  const kept = ours.find((id) => id === sessionStorage.getItem(keptAs));
  return showOne(kept ?? (await openShell(context)));
}
