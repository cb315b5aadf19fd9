import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

from tests.support import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """A real server on a free loopback port. It keeps nothing over a restart unless told to SAVE."""

    def __init__(self, program, folder, *options, config=()):
        import redis

        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        where = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder]
        self.command = [str(part) for part in (program, *config, *where, *(options or ("--save", "")))]
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        eventually(self.listening)
        eventually(self.client.ping)

    def listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def stopped(self):
        self.stop()
        yield
        self.start()


class Relay:
    """One address in front of a server. Each request waits for `before()`; new connections go to `port`."""

    def __init__(self, port, before=lambda: None):
        self.port, self.before = port, before
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.port)) as server:
            for line in (client, server):
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_forward, args=(server, client, time.time), daemon=True).start()
            _forward(client, server, lambda: self.before())


def _forward(source, sink, before):
    with suppress(OSError):
        while data := source.recv(1 << 20):
            before()
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
