"""Downloads of pretrained models for the tests that need real weights."""

import subprocess
import sys

import pytest

DOWNLOAD_SCRIPT = """
import sys
from uavcv.core.runtime import configure_process
configure_process()
from uavcv.nn.pretrained import download_repository
print(download_repository(sys.argv[1], "--model"))
"""


def download_model(repository):
    """Return the directory of a Hugging Face `repository`, or skip the test if the download fails.

    It runs in a subprocess: doctest collection imports `tests/offline/sitecustomize.py`, which
    ends the test process on any use of the network.
    """
    command = [sys.executable, "-c", DOWNLOAD_SCRIPT, repository]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        pytest.skip(f"needs {repository} from Hugging Face")
    return process.stdout.strip()
