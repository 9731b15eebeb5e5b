"""Print a result for each head and each object, with its group held out, for uavcv compare.

Usage: score_groups.py FEATURES.npz GROUP_PATTERN HEAD...
"""

import json
import re
import sys
from pathlib import Path

import numpy as np

from uavcv.classify.estimators import Estimator
from uavcv.classify.heads import HeadSettings

features_path, group_pattern, *heads = sys.argv[1:]
table = np.load(features_path)
names = np.array([Path(image).stem for image in table["images"]])
groups = np.array([re.search(group_pattern, name)[0] for name in names])
targets = np.unique(table["labels"], return_inverse=True)[1]
for head in heads:
    estimator = Estimator(head, table["features"], targets, HeadSettings())
    for group in np.unique(groups).tolist():
        is_held_out = groups == group
        if set(targets[~is_held_out]) != set(targets):
            sys.exit(f"{features_path}: a class occurs only in {group}, so it cannot be held out")
        predicted = estimator.predict_fold(~is_held_out, is_held_out).argmax(axis=1)
        is_correct = predicted == targets[is_held_out]
        for name, accuracy in zip(names[is_held_out], is_correct.astype(float), strict=True):
            tags = {"input": Path(features_path).stem, "head": head, "object": name}
            print(json.dumps({"accuracy": accuracy, "tags": tags}), flush=True)
