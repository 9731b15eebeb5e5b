#!/bin/bash
# On the drone: from each new photo to its geolocated detections, and to a new mission.
# Run it in the spool, where the camera writes to pictures/. After a crash, just run it again.
# Its arguments go to watch. It reads these variables:
#   MODEL      the detector: thermal-people for a search, or a file; by default, tree-crowns
#   TABLE      a color table to check the detector against, if there is one
#   AUTOPILOT  a MAVLink connection, if the drone is to be rerouted; then also AREA and HEIGHT
set -euo pipefail

fuse() { # Land cover may add objects, so they are located again.
    if [ -n "${TABLE:-}" ]; then uavcv fuse --table "$TABLE" | uavcv locate; else cat; fi
}

mkdir -p pictures
sure=/dev/null fused=/dev/null
if [ -n "${AUTOPILOT:-}" ]; then
    pipes=$(mktemp -d)
    sure=$pipes/sure fused=$pipes/fused
    trap 'rm -r "$pipes"' EXIT
    mkfifo "$sure" "$fused"
    {
        uavcv plan revisit --fused <(cat <&3) --upload "$AUTOPILOT" --within "$AREA" --height "$HEIGHT"
    } <"$sure" 3<"$fused" >/dev/null &
fi

# Confident objects reach the autopilot before fusion, and low-scoring ones after it. If the autopilot
# is lost, tee -p keeps writing the results.
uavcv watch pictures --done findings "$@" | uavcv detect - ${MODEL:+-m "$MODEL"} --conf 0.25 |
    uavcv locate | tee -p "$sure" | fuse | tee -p "$fused" | uavcv filter -o findings/
wait
