"""URLs of live streams, and the removal of credentials from them."""

import re

_STREAM_URL = re.compile(r"(?:rtsps?|udp)://", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"\b(?:rtsps?|udp|rtmps?|rtp|srt):/\S*", re.IGNORECASE)


def is_stream_url(name: str) -> bool:
    return bool(_STREAM_URL.match(name))


def redact_url(url: str) -> str:
    """Remove the user information, the query, and any `key=value` in the path.

    An unescaped password may contain any character, so it extends to the last `@`.

    >>> redact_url("rtsp://pilot:p@ss/w?rd@camera:554/live?token=1")
    'rtsp://camera:554/live'
    >>> redact_url("rtsp://camera/user=pilot&password=p@ss&channel=1")
    'rtsp://redacted'
    """
    scheme, _, rest = url.partition(":")
    if re.match(r"/*[^/?]+[/?].*=.*@", rest):  # The `@` may be in a password or in a parameter.
        return f"{scheme}://redacted"
    location = re.sub(r"([?#].*|[^/?#]*=.*)", "", rest.rpartition("@")[2], flags=re.DOTALL)
    return f"{scheme}://{location.lstrip('/')}"


def redact_urls(text: str) -> str:
    """Apply `redact_url` to each stream URL in a message that may have a secret."""
    return _URL_IN_TEXT.sub(
        lambda match: redact_url(match[0]) if re.search("[@=]", match[0]) else match[0], text
    )
