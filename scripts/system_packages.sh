#!/usr/bin/env bash
# The tests need Fashion-MNIST's files, a browser and curl. As root on Debian, install what is missing.
set -euo pipefail

missing=()
[ -d "${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}" ] || missing+=(dataset-fashion-mnist)
command -v "${CHROMIUM:-chromium}" > /dev/null || missing+=(chromium)
command -v curl > /dev/null || missing+=(curl)
[ ${#missing[@]} -gt 0 ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" > /dev/null
else
    echo "The tests need: sudo apt-get install ${missing[*]}" >&2
    echo "Or set FASHION_MNIST to the data set's folder, and CHROMIUM to a Chrome or Chromium." >&2
    exit 1
fi
