"""A chat endpoint that knows sums, on a loopback port of the test's. It ignores `n`, as some do."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return (
        200,
        {
            "choices": [{"message": message, "finish_reason": finish_reason}],
            "usage": {"completion_tokens": 7},
        },
        {},
    )


def total(body):
    return sum(map(int, re.findall(r"\d+", body["messages"][-1]["content"])))


def adding(body):
    return completion(f"The answer is {total(body)}.")


@contextmanager
def chat_server(answer=adding, owner="somebody"):
    """Yield the address and each request so far.

    `answer` gives a request's status, body and headers, or a function that may take its time to give them.
    """
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "adder", "owned_by": owner}]}, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                requests.append(
                    {"at": time.time(), "path": self.path, "key": self.headers["Authorization"], **body}
                )
                reply = answer(body)
            self.reply(*(reply() if callable(reply) else reply))

        def reply(self, status, body, headers):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()
