import gzip
import subprocess
import sys
from pathlib import Path

from runtimes.images.building import file, layer

RUNS = 100_000
SEEDS = [
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ntext\r\n--b--\r\n',
    gzip.compress(b"text" * 99, mtime=0),
    b'{"process": {"cmd": "sh", "args": ["-c"], "pid": 1}, "input": {"stdin": "YQ=="}, "path": "/a"}',
    b"path=a&signature=v1_YQ&signature_expiration=9999999999&username=Basic YTo=",
    b'{"fromImage": "a", "steps": [{"type": "ENV", "args": ["A", "b"]}, {"type": "WORKDIR", "args": ["/"]}]}',
    layer(file("a", b"text"))[:2048],
]


def test_no_bytes_crash_hang_or_swell_the_parsers_of_e2bs_api(tmp_path):
    for number, seed in enumerate(SEEDS):
        (tmp_path / str(number)).write_bytes(bytes([number]) + seed)
    limits = [f"-runs={RUNS}", "-seed=1", "-timeout=5", "-rss_limit_mb=512", "-max_len=4096"]
    command = [sys.executable, Path(__file__).with_name("e2b_target.py"), *limits, "."]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0, ended.stdout + ended.stderr[-3000:]
    assert f"Done {RUNS} runs" in ended.stderr
