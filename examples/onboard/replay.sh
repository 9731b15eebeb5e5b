#!/bin/bash
# The whole loop on one machine. Usage: replay.sh PHOTOS [WORK]
# The photos are copied to the drone's spool one by one, while the three services run. Alerts go to
# the Apprise URL in NOTIFY if there is one, and are listed in WORK/alerts.geojsonl. They are for large
# trees, or with MODEL=thermal-people, for people.
set -euo pipefail
here=$(dirname "$(realpath "$0")") photos=$(realpath "$1")
mkdir -p "${2:-work}"/{spool/pictures,inbox} && cd "${2:-work}"
rule=('name = "large tree"' 'min_score = 0.6' "min_area_m2 = ${LEAST_M2:-20}")
if [ "${MODEL:-}" = thermal-people ]; then rule=('name = "person"' 'labels = ["person"]'); fi
cat >rules.toml <<TOML
[[rule]]
$(printf '%s\n' "${rule[@]}")
notify = [${NOTIFY:+'"${NOTIFY}"'}]
TOML

set -m # Each service gets a process group, to be stopped as one.
(cd spool && exec "$here/drone.sh" >/dev/null) & services=(-$!)
uavcv send spool inbox --follow --previews 1024 & services+=(-$!)
INBOX=inbox RULES=rules.toml "$here/base.sh" --follow >>alerts.geojsonl & services+=(-$!)
trap 'kill -- "${services[@]}" 2>/dev/null' EXIT

for photo in "$photos"/*.[jJ][pP][gG]; do
    cp "$photo" spool/pictures/
    sleep "${EVERY:-2}"
done
for _ in $(seq 240); do
    [ "$(ls spool/pictures | wc -l)" = "$(ls inbox/findings/pictures 2>/dev/null | wc -l)" ] &&
        diff -rq spool/pictures inbox/pictures >/dev/null 2>&1 && break
    sleep 0.5
done
set +m
kill -- "${services[@]}" && wait 2>/dev/null && trap - EXIT

# Finish the work that the services left, then write the report.
INBOX=inbox RULES=rules.toml "$here/base.sh" >>alerts.geojsonl
uavcv dedupe inbox/findings --images inbox | uavcv report --images inbox -o report.html
echo "$(wc -l <alerts.geojsonl) alerts"
