"""The version check shared by all stored formats."""


def check_version(stored_version: int, supported_version: int) -> None:
    """Raise if the format is too new. Call it inside `wrap_read_errors`, which names the file."""
    if stored_version > supported_version:
        raise ValueError("it was written by a newer uavcv; upgrade")
