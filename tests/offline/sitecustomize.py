"""Loaded by every command that the tests start: any use of the network ends it with status 99."""

import os
import sys


def _reject_network_use(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        if str(arguments[1]).endswith(("/base.fork", "/torch.fork")):  # See fork_server.py.
            return
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    # Python's mail client looks up this machine's own name, to greet the server with.
    is_own_name = event == "socket.gethostbyname" and host == os.uname().nodename
    if host != "127.0.0.1" and not is_own_name:
        print(f"network use: {event} {host}", file=sys.stderr, flush=True)
        os._exit(99)


sys.addaudithook(_reject_network_use)
