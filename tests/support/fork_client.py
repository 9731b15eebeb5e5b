"""The client of `fork_server.py`. As a script, it stands in for the `uavcv` command."""

import marshal
import os
import socket
import sys

TORCH_COMMANDS = ("train", "models", "export", "features")


def run_forked(arguments, descriptors, environment):
    """Run uavcv with `descriptors` as stdin, stdout and stderr, and return its exit status."""
    has_checkpoint = any(argument.endswith((".pt", ".pth")) for argument in arguments)
    server = "torch" if has_checkpoint or (arguments and arguments[0] in TORCH_COMMANDS) else "base"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{environment['FORK_SERVERS']}/{server}.fork")
        socket.send_fds(connection, [b"\0"], descriptors)
        connection.sendall(marshal.dumps((arguments, os.getcwd(), dict(environment))))  # noqa: PTH109
        connection.shutdown(socket.SHUT_WR)
        return int(connection.recv(16))


if __name__ == "__main__":
    sys.exit(run_forked(sys.argv[1:], [0, 1, 2], os.environ))
