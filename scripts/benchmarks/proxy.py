"""A load balancer on loopback that deals requests in turn, and keeps the completions."""

import itertools
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def round_robin(*urls: str) -> Iterator[tuple[str, list[dict]]]:
    """Yields its URL, and the completions' choices in the order of their replies."""
    turns, choices = itertools.cycle(urls), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_completion = self.path == "/v1/completions"
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            url = (next(turns) if is_completion else urls[0]) + self.path
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            try:
                response = urllib.request.urlopen(request)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                content = response.read()
            if is_completion and response.status == 200:
                choices.extend(json.loads(content)["choices"])
            self.send_response(response.status)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            """Keeps the benchmark's output to its tables."""

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", choices
        finally:
            server.shutdown()
