"""The onboard pipeline: latency, recovery from kills and disconnects, and cluster overhead."""

import io
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, closing
from pathlib import Path

import landcover
import mosaic
import numpy as np
import psutil
from measure import ENVIRONMENT, WORK_DIRECTORY, measure_command, measure_interleaved, print_table
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support import flights
from tests.support.scenes import RED, read_tree, save_oracle
from tests.support.servers import (
    HOST,
    SftpServer,
    SmtpServer,
    find_free_port,
    run_in_background,
    wait_until,
)


def _reset_directory(name: str) -> Path:
    shutil.rmtree(directory := WORK_DIRECTORY / name, ignore_errors=True)
    (directory / "spool/pictures").mkdir(parents=True)
    return directory


def benchmark_onboard(data: Path) -> None:
    """Latency for IMAGES (48) Dubai images of 1024 px that arrive one at a time."""
    count = int(os.getenv("IMAGES", 48))
    landcover.build_crops(data)
    measure_command(
        f"uavcv lct build {data}/dubai-landcover-masks -o site.lct; uavcv export m.pt -o m.onnx"
    )
    photos, xmp = [], flights.make_xmp(flights.CameraPose().make_tags()).encode()
    for path in sorted((WORK_DIRECTORY / "land/images").iterdir()):
        Image.open(path).save(content := io.BytesIO(), "JPEG", quality=92, xmp=xmp)
        photos.append(content.getvalue())
    photos = photos[:: -(-len(photos) // count)]
    commands = ["watch .", "detect - -m ../../m.onnx", "fuse -q --table ../../site.lct", "locate"]
    rows = []
    for length, image_count in ((2, len(photos)), (3, len(photos)), (4, count)):
        command, times = " | ".join(f"uavcv {item}" for item in commands[:length]), []
        with (
            chdir(_reset_directory("loop") / "spool"),
            run_in_background(command, ENVIRONMENT, stdout=subprocess.PIPE) as loop,
        ):
            for index in range(image_count + 1):
                Path(f"pictures/{index}.jpg").write_bytes(photos[index % len(photos)])
                start_time = time.perf_counter()
                next(item for item in loop.stdout if b'"picture"' in item[:80])
                times.append(1000 * (time.perf_counter() - start_time))
                if index in (len(photos), count // 2, count):
                    children = psutil.Process(loop.pid).children()
                    memory = sum(item.memory_full_info().pss for item in children) / 1e6
                    values = (index, *np.percentile(times[1:], [50, 95]), memory)
                    rows.append([commands[length - 1].split()[0], *(f"{n:.0f}" for n in values)])
    print_table(["Up to", "Images", "Median ms", "95th percentile", "MB of all commands"], rows)


def benchmark_faults(data: Path, count: int = 50) -> None:
    """Synthetic photos arrive while the three services are killed and SFTP is disconnected."""
    rng, ground = random.Random(0), flights.make_ground_texture()
    with (
        chdir(_reset_directory("faults")),
        closing(SftpServer("base")) as sftp,
        closing(SmtpServer()) as smtp,
    ):
        model, inbox = save_oracle(Path("m.onnx").absolute()), sftp.root / "inbox"
        inbox.mkdir()
        Path("rules.toml").write_text(
            f'[[rule]]\nname = "all"\nnotify = ["{smtp.get_url("duty")}"]'
        )
        commands = [
            f"cd spool; MODEL={model} {WORK_DIRECTORY.parents[1]}/examples/onboard/drone.sh",
            f"uavcv send spool {sftp.options} --follow",
            f"uavcv alert {inbox} --rules rules.toml --follow --wait 0",
        ]
        services, partial_file_count = [ExitStack() for _ in commands], 0

        def restart_service(index: int) -> None:
            services[index].close()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            services[index].enter_context(run_in_background(commands[index], ENVIRONMENT, **quiet))

        for index in range(len(commands)):
            restart_service(index)
        for index in range(count):
            pixels = ground[index : index + 480, :640].copy()
            pixels[200:240, 300:340] = RED
            flights.CameraPose(50 * index).save_photo(f"spool/pictures/{index}.jpg", pixels)
            time.sleep(rng.uniform(0.2, 1.6))
            if (service_index := rng.randrange(4)) < len(commands):
                restart_service(service_index)
            else:
                sftp.drop_after = sftp.received_bytes + rng.randrange(200_000)
            received_files = {k: v for k, v in read_tree(inbox).items() if ".uavcv" not in k}
            partial_file_count += sum(
                Path("spool", name).read_bytes() != content
                for name, content in received_files.items()
            )

        def get_alerted_images() -> set[str]:
            return {mail.get_body(["plain"]).get_content().split()[-1] for mail in smtp.messages}

        wait_until(
            lambda: len(get_alerted_images()) == len(list(inbox.glob("pictures/*.jpg"))) == count,
            120,
        )
        for service in services:
            service.close()
        are_originals_equal = read_tree(inbox / "pictures") == read_tree("spool/pictures")
        cells = [
            count,
            len(get_alerted_images()),
            len(smtp.messages) - count,
            partial_file_count,
            "yes" if are_originals_equal else "no",
        ]
        print_table(
            ["Faults and photos", "Alerted", "Sent twice", "Partial files", "Originals equal"],
            [list(map(str, cells))],
        )


def benchmark_cluster(data: Path) -> None:
    """A scheduler and two workers of one thread, all on the same two cores as the command."""
    mosaic.build_mosaic(data, WORK_DIRECTORY / "240.tif", 240)
    measure_command(f"uavcv lct build {data}/dubai-landcover-masks -o site.lct")
    photos, port = data / "flight-brighton-dji/images", find_free_port()
    address, dashboard_options = (
        f"tcp://{HOST}:{port}",
        f"--no-dashboard --dashboard-address {HOST}:0",
    )
    worker = f"dask worker {address} --host {HOST} --nworkers 2 --nthreads 1 {dashboard_options}"
    commands = [
        "uavcv detect 240.tif -m m.pt -o out.geojsonl",
        f"uavcv features {data}/ucmerced-classes/train --no-cache -o out.npz",
        f"uavcv enhance {photos} --steps clahe,wb -o out/",
        "uavcv classify 240.tif -m site.lct --gsd native -o out.tif",
        "uavcv tile 240.tif --size 1024 -o out/",
    ]
    with ExitStack() as stack:
        for command in (f"dask scheduler --host {HOST} --port {port} {dashboard_options}", worker):
            stack.enter_context(run_in_background(command, ENVIRONMENT, stderr=subprocess.DEVNULL))
        measure_command(
            f"uavcv features {photos} -o out.npz; uavcv detect {photos} --cluster {address}"
        )
        rows = []
        for command, round_count in zip(commands, (1, 1, 3, 3, 3), strict=True):
            local_cost, cluster_cost = measure_interleaved(
                {"a": command, "b": f"{command} --cluster {address}"}, round_count
            ).values()
            overhead = f"{cluster_cost.seconds / local_cost.seconds - 1:.0%}"
            rows.append(
                [
                    command.split()[1],
                    f"{local_cost.seconds:.1f}",
                    f"{cluster_cost.seconds:.1f}",
                    overhead,
                ]
            )
    print_table(["Command", "Seconds alone", "On the cluster", "Overhead"], rows)


PARTS = (benchmark_onboard, benchmark_faults, benchmark_cluster)
