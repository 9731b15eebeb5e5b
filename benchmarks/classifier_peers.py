"""Baseline feature extraction and SVM. Usage: classifier_peers.py NAME INPUT..."""

import os
import sys
from pathlib import Path

import numpy as np

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")  # uavcv cached the weights.


def run_features(directory: str) -> None:
    """Extract VGG-16 features with timm: batched, channels-last, on all cores."""
    import cv2
    import timm
    import torch

    torch.set_num_threads(os.cpu_count())
    network = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    network.to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    paths, rows = sorted(Path(directory).rglob("*.jpg")), []
    for start in range(0, len(paths), 8):
        images = (cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths[start : start + 8])
        batch = np.array(
            [cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA) for image in images]
        )
        with torch.inference_mode():
            inputs = ((torch.from_numpy(batch) / 255 - mean) / std).permute(0, 3, 1, 2)
            rows.append(network.forward_features(inputs).flatten(1).numpy())
    np.savez("timm.npz", features=np.concatenate(rows))


def run_svm(train: str, val: str = "") -> None:
    from sklearn.svm import SVC

    with np.load(train) as archive:
        classifier = SVC(C=14.5).fit(archive["features"], archive["labels"])
    if val:
        Path("svc.txt").write_text("\n".join(classifier.predict(np.load(val)["features"])))


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
