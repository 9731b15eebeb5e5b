"""Train a classifier, run it on the val split, and print its scores with its time and memory.

Usage: timed.py DATASET MODEL.clf NAME [OPTION...]
"""

import json
import resource
import subprocess
import sys
import time


def run_uavcv(*arguments: str, stdin: bytes = b"") -> tuple[bytes, float]:
    start = time.perf_counter()
    result = subprocess.run(["uavcv", *arguments], input=stdin, stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout, time.perf_counter() - start


dataset, model, name, *options = sys.argv[1:]
_, train_s = run_uavcv(
    "train", "classifier", dataset, "--split", "train", "--no-cache", "-q", "-o", model, *options
)
predictions, classify_s = run_uavcv("classify", f"{dataset}/val", "-m", model)
scores, _ = run_uavcv(
    "eval",
    "--truth",
    dataset,
    "--split",
    "val",
    "--tag",
    f"model={name}",
    "--json",
    stdin=predictions,
)
peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
print(
    json.dumps(
        json.loads(scores)
        | {"train_s": train_s, "classify_s": classify_s, "peak_gb": peak_bytes / 1e9}
    )
)
