import assert from "node:assert/strict";
import { CommandExitError, FileNotFoundError, Sandbox } from "e2b";

const sandbox = await Sandbox.create({ metadata: { sdk: "node" }, envs: { WORD: "hi" } });
await sandbox.files.write([
  { path: "a/one.txt", data: "1" },
  { path: "a/two.txt", data: "2" },
]);
assert.equal((await sandbox.commands.run("echo $WORD; cat a/*")).stdout, "hi\n12");
await assert.rejects(sandbox.commands.run("exit 3"), CommandExitError);
await assert.rejects(sandbox.files.read("missing"), FileNotFoundError);
assert.equal((await sandbox.files.list("a")).length, 2);
assert.equal(await (await fetch(await sandbox.downloadUrl("a/one.txt"))).text(), "1");

const reader = await sandbox.commands.run("head -1", { background: true, stdin: true });
await sandbox.commands.sendStdin(reader.pid, "line\n");
assert.equal((await reader.wait()).stdout, "line\n");

let shown = "";
const terminal = await sandbox.pty.create({ rows: 9, cols: 50, onData: (data) => (shown += Buffer.from(data)) });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /9 50/);

const { promise: changed, resolve } = Promise.withResolvers();
const watch = await sandbox.files.watchDir("a", resolve);
await sandbox.files.remove("a/two.txt");
assert.equal((await changed).name, "two.txt");
await watch.stop();

await sandbox.pause();
const listed = await Sandbox.list({ query: { metadata: { sdk: "node" }, state: ["paused"] } }).nextItems();
assert.equal(await (await Sandbox.connect(listed[0].sandboxId)).files.read("a/one.txt"), "1");
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
