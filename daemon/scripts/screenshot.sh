#!/bin/sh
# Saves a picture of a web page, and prints what the page wrote to its console.

fail() {
    printf '%s\n' "$1" >&2
    exit 1
}

page=$1 picture=${2:-/tmp/screenshot.png} size=${3:-1280x800}
case $page in "" | -*) fail "Usage: screenshot URL_OR_FILE [PICTURE.png] [WIDTHxHEIGHT]" ;; esac
case $picture in *.png) ;; *) fail "The picture's name must end in .png, unlike $picture." ;; esac
printf '%s\n' "$size" | grep -Eqx '[1-9][0-9]{1,3}x[1-9][0-9]{1,3}' || fail "$size is not a size such as 1280x800."
case $page in
    *://* | data:*) ;;
    /*) page=file://$page ;;
    *) if [ -e "$page" ]; then page=file://$PWD/$page; else page=http://$page; fi ;;
esac

scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT
"${0%/*}/chromium" --user-data-dir="$scratch" --screenshot="$scratch/page.png" --window-size="${size%x*},${size#*x}" \
    --hide-scrollbars --virtual-time-budget=5000 --timeout=20000 --enable-logging=stderr --log-level=0 \
    "$page" >"$scratch/log" 2>&1
sed -n 's/^\[[^]]*CONSOLE[^]]*\] /Console: /p' "$scratch/log" | grep -v 'source: chrome:' | head -n 20
cause=$(grep -o 'Page load failed.*' "$scratch/log") && fail "$cause ($page)"
[ -s "$scratch/page.png" ] || fail "Chromium made no picture. $(grep -v dbus/ "$scratch/log" | tail -n 5)"
mkdir -p "$(dirname -- "$picture")" && cat "$scratch/page.png" >"$picture" && echo "Saved $picture."
