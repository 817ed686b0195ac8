"""`keyvm ws shell` on a real pseudo-terminal, `follow` and `forward`."""

import os
import random
import re
import socket
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from client.support import KEYVM, as_json, keyvm, type_and_await
from harness import wait_until

RAW = """import os, signal, tty
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b'<%d %d>' % tuple(os.get_terminal_size())))
tty.setraw(0)
os.write(1, b'<raw>')
while (key := os.read(0, 1)) != b'q':
    os.write(1, b'<%d>' % key[0])
"""
COUNT = """import socket
server = socket.create_server(('127.0.0.1', 5432))
print(flush=True)
connection = server.accept()[0]
size = 0
while data := connection.recv(65536):
    size += len(data)
    connection.sendall(data)
connection.sendall(b'%d' % size)
connection.close()
"""


def test_the_shell_is_raw_follows_the_window_and_outlasts_a_suspend(daemon):
    workspace, (ours, theirs) = daemon.open(), os.openpty()
    workspace.write("raw.py", RAW.encode())
    termios.tcsetwinsize(ours, (30, 100))
    modes = termios.tcgetattr(theirs)

    converse = partial(type_and_await, ours)
    command = [*KEYVM, "ws", "shell", workspace.key]
    with subprocess.Popen(command, env=daemon.env, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        try:
            converse(b"", b"$ ")
            converse(b"stty size; sleep 999\r", b"30 100")
            wait_until(lambda: workspace.run("pgrep -x sleep").exit_code == 0, "the job")
            converse(b"\x03", b"$ ")
            converse(b"python3 raw.py; exit 7\r", b"<raw>")
            converse(b"\x03\x1a\x1b\r", b"<3><26><27><13>")
            termios.tcsetwinsize(ours, (40, 120))
            converse(b"", b"<120 40>")
            workspace.suspend()
            converse(b"a", b"<97>")
            os.write(ours, b"q")
            assert shell.wait(60) == 7
        finally:
            shell.kill()
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)
    piped = subprocess.run(command, env=daemon.env, input=b"", capture_output=True)
    assert (piped.returncode, b"ws exec" in piped.stderr) == (255, True)


def test_a_command_from_elsewhere_is_canceled_and_followed(daemon):
    workspace = daemon.open()
    session_id = workspace.start("trap 'echo bye; exit 3' TERM; touch ready; sleep 999 & wait")
    workspace.sh("until [ -e ready ]; do sleep .05; done")
    assert as_json(daemon, "ws", "cancel", workspace.key, session_id)["canceled"]
    assert keyvm(daemon, "ws", "follow", workspace.key, session_id, code=3).stdout == b"bye\n"


def test_forward_wakes_it_and_carries_bytes_and_a_half_close(daemon):
    workspace, data = daemon.open(), random.Random(0).randbytes(8 << 20)
    workspace.write("count.py", COUNT.encode())
    workspace.sh("mkfifo ready; python3 count.py >ready 2>&1 & read <ready")
    workspace.suspend()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*KEYVM, "ws", "forward", workspace.key, "0:5432"], env=daemon.env, **pipes
    ) as forward:
        try:
            address = ("127.0.0.1", int(re.search(r":(\d+)", forward.stdout.readline())[1]))
            with socket.create_connection(address, timeout=60) as connection, ThreadPoolExecutor() as threads:
                echoed = threads.submit(connection.makefile("rb").read)
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                assert echoed.result() == data + b"%d" % len(data)
            with socket.create_connection(address, timeout=60) as connection:
                assert connection.recv(1) == b""
            assert "listens on port 5432" in forward.stderr.readline()
        finally:
            forward.kill()
