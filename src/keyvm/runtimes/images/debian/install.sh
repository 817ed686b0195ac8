# Runs apt-get with the given arguments on the packages in this folder, and leaves apt's own lists alone.
set -eu
bundle=${0%/*}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
echo "deb [trusted=yes] file:$bundle ./" >"$work/sources.list"
cat >"$work/apt.conf" <<SETTINGS
#clear APT::Update::Post-Invoke-Success;
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "$work/none";
Dir::State::Lists "$work/lists";
Dir::Cache "$work";
APT::Sandbox::User "root";
APT::Install-Recommends "false";
DPkg::Lock::Timeout "600";
DPkg::Options { "--force-confold"; };
Dpkg::Use-Pty "false";
SETTINGS
export DEBIAN_FRONTEND=noninteractive
/usr/bin/apt-get -c "$work/apt.conf" -qq update
/usr/bin/apt-get -c "$work/apt.conf" -qq -o APT::Status-Fd=3 --no-remove "$@" 3>&1
