# Runs inside a new Debian base.
set -eu
useradd --create-home --uid 1000 --shell /bin/bash user
printf 'Defaults !fqdn\nDefaults env_keep += "DEBIAN_FRONTEND"\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# Every command is a login shell. Debian's profile starts two programs and replaces the caller's PATH.
cat >/etc/profile <<'PROFILE'
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ] && [ -r /etc/bash.bashrc ]; then . /etc/bash.bashrc; fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
PROFILE
# It clears the screen when a login shell exits.
rm /home/user/.bash_logout

# The workspace is the environment: there is no system Python to protect.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf
git config --system init.defaultBranch main
# uv's cache and a project are often on different mounts, where it would warn at each install.
mkdir -p /etc/uv
echo 'link-mode = "copy"' >/etc/uv/uv.toml

# pip refuses to replace a package that has no list of its files, as Debian's have none. Given an empty list,
# it leaves Debian's files alone, and installs its own version in /usr/local, which Python searches first.
list_nothing='for folder in /usr/lib/python3/dist-packages/*-info/; do touch $folder/RECORD 2>/dev/null || :; done'
sh -c "$list_nothing"
cat >/etc/apt/apt.conf.d/80keyvm <<SETTINGS
DPkg::Pre-Invoke { "find /usr/lib/python3/dist-packages -maxdepth 2 -name RECORD -empty -delete 2>/dev/null || :"; };
DPkg::Post-Invoke { "$list_nothing"; };
APT::Update::Post-Invoke-Success { "touch /var/lib/apt/updated"; };
APT::Install-Recommends "false";
Acquire::Languages "none";
Dpkg::Use-Pty "false";
SETTINGS

# A workspace reads no manuals, and syncs its disk when it parks. Java's packages fail without the folder.
mkdir -p /usr/share/man/man1
cat >/etc/dpkg/dpkg.cfg.d/keyvm <<'SETTINGS'
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
SETTINGS

# A template outlives the mirror's lists of packages, so apt fetches them when they are missing or a day old.
cat >/usr/local/bin/apt-get <<'WRAPPER'
#!/bin/sh
case " $* " in *" install "* | *" build-dep "* | *upgrade\ * | *" download "* | *" search "* | *" show "* | *" policy "*)
    if [ -z "$(find /var/lib/apt/lists -maxdepth 1 -name '*Packages*')" ] ||
        [ -z "$(find /var/lib/apt/updated -mtime 0 2>/dev/null)" ]; then
        if [ "$(id -u)" = 0 ]; then /usr/bin/apt-get update -qq; else sudo -n apt-get update -qq; fi >&2 </dev/null
    fi
    # Without a terminal, nobody can answer the question whether to go on.
    [ -t 0 ] || set -- -o APT::Get::Assume-Yes=true "$@"
esac
exec "/usr/bin/${0##*/}" "$@"
WRAPPER
chmod 755 /usr/local/bin/apt-get
ln -s apt-get /usr/local/bin/apt
ln -s apt-get /usr/local/bin/apt-cache

# The agent writes these in each machine.
rm -f /etc/hostname /etc/resolv.conf
