import subprocess
import sys
from pathlib import Path

from keyvm.protocol import messages
from keyvm.protocol.frames import Kind, encode

RUNS = 200_000


def test_no_bytes_crash_hang_or_swell_the_hosts_end_of_the_link(tmp_path):
    message = messages.encode({"a": [1]}, b"data")
    for kind in Kind:
        frames = encode(Kind.OPEN, 2) + encode(Kind.DATA, 1, message) + encode(kind, 2, message[:4])
        (tmp_path / kind.name).write_bytes(b"\5" + frames)
    limits = [f"-runs={RUNS}", "-seed=1", "-timeout=5", "-rss_limit_mb=256", "-max_len=4096"]
    command = [sys.executable, Path(__file__).with_name("link_target.py"), *limits, "."]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0, ended.stdout + ended.stderr[-3000:]
    assert f"Done {RUNS} runs" in ended.stderr
