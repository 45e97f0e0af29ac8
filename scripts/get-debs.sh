#!/usr/bin/env bash
# get-debs.sh DIR SUITE PACKAGE...: download the packages of a Debian suite, and the libraries that
# they need, as DIR/pool/.../*.deb. DIR is then a mirror for `ray-ckpt setup`. apt checks the
# signatures; nothing outside DIR changes. Needs Debian's package lists (apt-get update).
set -euo pipefail
dest=$(realpath -m "${1:?usage: get-debs.sh DIR SUITE PACKAGE...}") suite=$2
shift 2
work=$(mktemp -d); trap 'rm -rf "$work"' EXIT; cd "$work"
mkdir -p lists/partial cache/archives/partial; : >status

mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | sed -n 1p)
echo "deb ${mirror:?apt knows no Debian mirror: run apt-get update} $suite main" >sources.list
apt=(apt-get -qq -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts=- -oAPT::Sandbox::User="$(id -un)"
  -oDir::State::Lists="$work/lists" -oDir::State::status="$work/status" -oDir::Cache="$work/cache")
"${apt[@]}" update
mapfile -t libraries < <("${apt[@]}" -s --no-install-recommends install "$@" | awk '/^Inst lib/ {print $2}')
"${apt[@]}" download --print-uris "$@" "${libraries[@]}" >uris
"${apt[@]}" download "$@" "${libraries[@]}"
while read -r uri file _; do
  path=pool/${uri#*/pool/} path=${path%\'}
  install -D -m 644 "$file" "$dest/$(printf '%b' "${path//%/\\x}")"
done <uris
