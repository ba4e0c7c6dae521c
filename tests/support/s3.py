"""An S3 server on loopback, and a relay in front of it that can be made to fail."""

import http.client
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def s3_server():
    """moto's, unless TRAINER_TEST_S3_PORT names the loopback port of a real one."""
    if port := os.environ.get("TRAINER_TEST_S3_PORT"):
        yield int(port)
        return
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.target = port
        # Takes a method and a path. Gives None to pass the request on, a status to answer with, "drop",
        # "cut" for half of the answer, or a status with its code.
        self.fault = lambda method, path: None
        self.failed, self.largest_body, self.ranges = 0, 0, []
        # If the buckets have a region, a request that is not signed for it gets the status and code of `redirect`.
        self.region, self.redirect, self.signatures = None, (301, "PermanentRedirect"), []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.largest_body = max(self.server.largest_body, len(body))
        self.server.ranges.append(self.headers.get("Range"))
        self.server.signatures.append(signature := self.headers.get("Authorization", ""))
        is_elsewhere = self.server.region and f"/{self.server.region}/s3/" not in signature
        fault = self.server.redirect if is_elsewhere else self.server.fault(self.command, self.path)
        self.server.failed += fault is not None
        if fault == "drop":
            self.close_connection = True
            return
        if fault and fault != "cut":
            codes = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}
            fault, code = fault if isinstance(fault, tuple) else (fault, codes[fault])
            status, headers, answer = fault, [], f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        else:
            target = http.client.HTTPConnection("127.0.0.1", self.server.target)
            target.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = target.getresponse()
            status, headers, answer = response.status, response.getheaders(), response.read()
            target.close()
        self.send_response_only(status)
        if is_elsewhere:
            self.send_header("x-amz-bucket-region", self.server.region)
        for key, value in headers:
            if self.command == "HEAD" or key.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(key, value)
        if self.command != "HEAD" or fault:
            self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)
        self.close_connection |= fault == "cut"

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _relay

    def log_message(self, *_):
        pass
