"""An OpenAI-compatible endpoint on loopback, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def endpoint(reply, whole=False):
    """Yields its URL and the requests so far. `reply(prompt)` gives text, or a status, headers and a body.

    With `whole`, it is given the request and not just the last message.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
            answer = reply(body if whole else body["messages"][-1]["content"])
            if isinstance(answer, str):
                answer = (
                    200,
                    {},
                    json.dumps({"choices": [{"message": {"role": "assistant", "content": answer}}]}),
                )
            status, headers, text = answer
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text.encode())}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def quiz_judge(prompt):
    """A scripted judge for `quiz`. It grades a right answer 9, and has each action use the one before."""
    if attempts := prompt.split("Attempt ")[1:]:
        return "\n".join(
            f"Grade of attempt {n}: {9 * ('Right.' in text)}" for n, text in enumerate(attempts, 1)
        )
    return "\n".join(
        f"Action {n} is an error: no\nAction {n} uses: {n - 1}\nAction {n} inherits errors of: none"
        for n in range(1, prompt.count("Seen:"))
    )
