"""Crop a random sample of labeled objects into a directory per class.

Usage: sample_objects.py DATASET OUTPUT_DIRECTORY GROUP_PATTERN COUNT

It takes COUNT objects of each group, the first match of GROUP_PATTERN in an image's name, with as
equal classes as that group allows. A crop's name starts with its image's.
"""

import random
import re
import sys
from collections import defaultdict
from itertools import chain, islice, zip_longest
from pathlib import Path

from PIL import Image

from uavcv.labels.read import LabelReader

# A larger crop would exceed VGG's 224 px after ESRGAN, and lose the added detail again.
MIN_SIZE_PX, MAX_SIZE_PX = 16, 56

dataset, output_directory, group_pattern, count = sys.argv[1:]
objects_by_group = defaultdict(lambda: defaultdict(list))
for sample in LabelReader().read_dataset(Path(dataset)).samples:
    path = Path(sample.image)
    objects_by_class = objects_by_group[re.search(group_pattern, path.name)[0]]
    for index, box in enumerate(sample.objects.boxes.round().tolist()):
        if all(MIN_SIZE_PX <= side <= MAX_SIZE_PX for side in (box[2] - box[0], box[3] - box[1])):
            label = sample.objects.labels[index]
            objects_by_class[label].append((path, box, f"{label}/{path.stem}_{index}.png"))

rng = random.Random(0)
for objects_by_class in objects_by_group.values():
    shuffled = (rng.sample(objects, len(objects)) for objects in objects_by_class.values())
    interleaved = filter(None, chain.from_iterable(zip_longest(*shuffled)))
    for path, box, name in islice(interleaved, int(count)):
        (output_path := Path(output_directory, name)).parent.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.crop(box).save(output_path)
