"""The provider behind HTTP on loopback."""

import contextlib
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .provider import Provider

DRIP_SECONDS = 0.05
GZIP_FORMAT = 16 + zlib.MAX_WBITS


class ScriptedModel(Provider, ThreadingHTTPServer):
    """A `Provider` that listens at `url` from when it is made until its `with` block ends."""

    request_queue_size = 256
    retry_after_ms = 1

    def __init__(self, script=None, *, habit=None, prices=None):
        Provider.__init__(self, script, habit=habit, prices=prices)
        ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.send(self.server.get(self.path))

    def do_POST(self):
        self.send(self.server.post(self.path, self.read_body(), self.headers.items()))

    def read_body(self):
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.read_line().partition(b";")[0], 16):
            chunks.append(self.read(size))
            self.read_line()
        while self.read_line().strip():
            pass
        return b"".join(chunks)

    def read(self, size):
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError("the request was cancelled")
        return data

    def read_line(self):
        if not (line := self.rfile.readline()):
            raise ConnectionResetError("the request was cancelled")
        return line

    def send(self, response):
        reply, content = response.reply, response.content
        if reply.delay:
            time.sleep(reply.delay)
        if not isinstance(content, bytes):
            return self.send_chunks(response, content, reply.after_event)
        if reply.gzip:
            response.headers["Content-Encoding"] = "gzip"
        if reply.keep_alive:
            chunks = dripped(content, reply.keep_alive)
            return self.send_chunks(response, gzipped(chunks) if reply.gzip else chunks)
        content = zlib.compress(content, wbits=GZIP_FORMAT) if reply.gzip else content
        self.send_head(response, {"Content-Length": len(content)})
        return self.wfile.write(content)

    def send_chunks(self, response, chunks, after_each=None):
        self.send_head(response, {"Transfer-Encoding": "chunked"})
        for number, chunk in enumerate(chunks):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if after_each:
                after_each(number)
        self.wfile.write(b"0\r\n\r\n")

    def send_head(self, response, framing):
        self.send_response_only(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("retry-after-ms", self.server.retry_after_ms)
        for name, value in (response.headers | framing).items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()

    def log_message(self, *args):
        pass


def dripped(content, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield b"\n"
        time.sleep(DRIP_SECONDS)
    yield content


def gzipped(chunks):
    compressor = zlib.compressobj(wbits=GZIP_FORMAT)
    for chunk in chunks:
        yield compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH)
    yield compressor.flush()
