# Runs in a throwaway sandbox. Copies the agent's programs to /out, with no link, since Windows has none.
set -eu
library=$(echo /usr/lib/python3.*)
mkdir -p /out/lib /out/usr/bin /out/usr/lib
cp -L /usr/bin/python3 /out/usr/bin/agent
cp -L /usr/bin/rg /out/usr/bin
tar -C /usr/lib --exclude=__pycache__ --exclude='config-*' --exclude=sitecustomize.py --exclude=test \
    -ch "${library##*/}" | tar -C /out/usr/lib -x --no-same-owner
tar -C /usr/lib --exclude=__pycache__ -ch python3/dist-packages/PIL | tar -C /out/usr/lib -x --no-same-owner
ldd /usr/bin/python3 /usr/bin/rg "$library"/lib-dynload/*.so /usr/lib/python3/dist-packages/PIL/*.so >/tmp/needed
cp -L $(awk '$2 == "=>" && $3 ~ /^\// {print $3}' /tmp/needed | sort -u) /out/lib
cp -L "$(awk '$1 ~ /ld-linux/ {print $1; exit}' /tmp/needed)" /out/loader
