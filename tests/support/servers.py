"""SFTP and SMTP servers on the loopback interface, and process helpers."""

import email
import email.policy
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import paramiko
from aiosmtpd.controller import Controller

HOST = "127.0.0.1"


def find_free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.01)
    return result


@contextmanager
def run_in_background(command_line, environment, **streams):
    """Start a shell command line, and kill its process group on exit, or if this process dies."""
    process = subprocess.Popen(
        ["bash", "-c", command_line], env=environment, start_new_session=True, **streams
    )
    watchdog = subprocess.Popen(
        ["bash", "-c", f"read; kill -9 -- -{process.pid}"],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        watchdog.kill()
        watchdog.communicate()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.communicate()


def _return_sftp_status(operation):
    def method(self, *arguments):
        try:
            result = operation(self, *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return method


class _Handle(paramiko.SFTPHandle):
    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))

    def write(self, offset, data):
        self.server.received_bytes += len(data)
        if self.server.received_bytes > self.server.drop_after:
            self.server.drop_after = float("inf")
            self.server.drop_connections()
        return super().write(offset, data)


class _FileSystem(paramiko.SFTPServerInterface):
    def __init__(self, server):
        self.server = server

    def _resolve_path(self, path):
        return self.server.root / path.lstrip("/")

    @_return_sftp_status
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(self._resolve_path(path).stat())

    @_return_sftp_status
    def open(self, path, flags, attributes):
        handle, mode = _Handle(flags), "r+b" if flags & (os.O_WRONLY | os.O_RDWR) else "rb"
        handle.readfile = handle.writefile = os.fdopen(
            os.open(self._resolve_path(path), flags, 0o644), mode, 0
        )
        handle.server = self.server
        return handle

    @_return_sftp_status
    def rename(self, old, new):
        self._resolve_path(old).replace(self._resolve_path(new))
        self.server.renamed_paths.append(new)

    lstat, posix_rename = stat, rename
    mkdir = _return_sftp_status(lambda self, path, attributes: self._resolve_path(path).mkdir())
    remove = _return_sftp_status(lambda self, path: self._resolve_path(path).unlink())


class SftpServer(paramiko.ServerInterface):
    """An SFTP server that writes the client key to `id` and its host key to `known_hosts`."""

    def __init__(self, root):
        self.root, self.renamed_paths, self.received_bytes, self.drop_after = (
            Path(root).absolute(),
            [],
            0,
            float("inf"),
        )
        self.root.mkdir()
        self._socket, self._transports = socket.create_server((HOST, 0)), []
        self.host_key, self._user_key = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate()
        self._user_key.write_private_key_file("id")
        port = self._socket.getsockname()[1]
        Path("known_hosts").write_text(
            f"[{HOST}]:{port} {self.host_key.get_name()} {self.host_key.get_base64()}\n"
        )
        self.url = f"sftp://pilot@{HOST}:{port}/inbox"
        self.options = f"{self.url} --identity id --known-hosts known_hosts"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while True:
                self._transports.append(transport := paramiko.Transport(self._socket.accept()[0]))
                transport.add_server_key(self.host_key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _FileSystem)
                transport.start_server(threading.Event(), self)

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if key == self._user_key else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel_id):
        return paramiko.OPEN_SUCCEEDED

    def drop_connections(self):
        for transport in self._transports:
            with suppress(OSError):
                transport.sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._socket.close()
        self.drop_connections()


class SmtpServer:
    def __init__(self):
        self.messages, self.is_down = [], False
        self._controller = Controller(self, HOST, find_free_port(), server_hostname="base")
        self._controller.start()

    async def handle_DATA(self, server, session, envelope):
        if self.is_down:
            return "451 later"
        self.messages.append(
            email.message_from_bytes(envelope.content, policy=email.policy.default)
        )
        return "250 OK"

    def get_url(self, name):
        return (
            f"mailto://{HOST}:{self._controller.port}?from=uavcv@example.org&to={name}@example.org"
        )

    def get_subjects(self, name):
        return [mail["Subject"] for mail in self.messages if name in mail["To"]]

    def close(self):
        self._controller.stop()
