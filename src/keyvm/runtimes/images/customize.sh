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

# There are no manuals, but Java's packages fail without their folder.
mkdir -p /usr/share/man/man1

# mmdebstrap copies these from the host.
rm -f /etc/hostname /etc/resolv.conf
