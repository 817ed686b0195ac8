// A shell in the workspace. It goes on when the page is left, and this tab finds it again.
import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { faint } from "../parts.js";

const ATTACH_AGAIN = 1012;
const OFFSET_BYTES = 8;

async function findOrOpen({ api, path, view }) {
  const name = `keyvm.terminal.${view.id}`;
  const kept = sessionStorage.getItem(name);
  const found = kept && (await api.get(`${path}/pty/${kept}`).catch(() => null));
  if (found?.state === "running") return kept;
  const session_id = `console-${crypto.getRandomValues(new BigUint64Array(1))}`;
  const opened = await api.send("POST", `${path}/pty`, { session_id });
  if (opened.error) throw new Error(opened.error);
  sessionStorage.setItem(name, session_id);
  return session_id;
}

export async function terminal(context) {
  const { api, path, fail } = context;
  const [{ Terminal }, { FitAddon }, id] = await Promise.all([
    import("../vendor/xterm.js"),
    import("../vendor/addon-fit.js"),
    findOrOpen(context),
  ]);
  const fontFamily = getComputedStyle(document.body).getPropertyValue("--mono");
  const screen = new Terminal({
    fontFamily,
    fontSize: 13,
    cursorBlink: true,
    scrollback: 5000,
    theme: { background: "#0b0f10" },
  });
  const [fitter, box, ended] = [new FitAddon(), h(""), new AbortController()];
  const signal = AbortSignal.any([context.signal, ended.signal]);
  let [socket, offset] = [null, 0];

  const send = (data) => socket?.readyState === WebSocket.OPEN && socket.send(data);
  const sendSize = () => send(JSON.stringify({ type: "resize", rows: screen.rows, cols: screen.cols }));

  function end(error) {
    ended.abort();
    fail(error);
  }

  function receive({ data }) {
    if (typeof data !== "string") {
      offset = Number(new DataView(data).getBigUint64(0)) + data.byteLength - OFFSET_BYTES;
      return screen.write(new Uint8Array(data, OFFSET_BYTES));
    }
    const event = JSON.parse(data);
    if (event.type === "error") end(new Refusal(event.error.error));
    if (event.type === "exit") end(new Error(`The shell has ended, with the code ${event.session.exit_code}.`));
  }

  // A page is not told why a handshake was refused, so a plain request asks.
  async function closed({ code }) {
    if (signal.aborted) return;
    const error = await api.get(`${path}/pty/${id}`).then(
      () => code !== ATTACH_AGAIN && new Error("The connection was lost."),
      (refusal) => refusal,
    );
    if (error) end(error);
    else attach();
  }

  function attach() {
    socket = api.socket(`${path}/pty/${id}/attach`, { output_format: "binary", offset }, signal);
    Object.assign(socket, { onmessage: receive, onclose: closed, onopen: sendSize });
  }

  screen.loadAddon(fitter);
  screen.onData((text) => send(new TextEncoder().encode(text)));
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
  return [
    h(".terminal-box", {}, box),
    faint("The workspace stays awake while this tab is open. Shift+Tab leaves the terminal."),
  ];
}
