"""Synthetic videos with known frame times."""

from fractions import Fraction

import av
import numpy as np


def save_h264(path, frames, times_s, **container_options):
    """Write H.264 with B-frames, in which each frame is presented at its entry of `times_s`."""
    with av.open(str(path), "w", options=container_options) as container:
        stream = None
        for pixels, time_s in zip(frames, times_s, strict=True):
            if stream is None:
                options = {"g": "10", "crf": "16", "preset": "superfast"}
                size = {"height": pixels.shape[0], "width": pixels.shape[1]}
                stream = container.add_stream("libx264", 10, options, **size)
                stream.codec_context.time_base = Fraction(1, 1000)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(time_s * 1000), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def make_numbered_frames(count):
    """Return noisy frames whose mean value is 20 + 5 * index."""
    noise = np.random.default_rng(0).integers(-10, 11, (count, 48, 64, 1)).repeat(3, axis=3)
    return (noise + 20 + 5 * np.arange(count).reshape(-1, 1, 1, 1)).astype(np.uint8)
