"""As much of S3 as Ray needs to list and fetch adapters, on loopback. Ray takes no local path."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

OBJECTS = {f"lora/{name}/adapter_config.json": b'{"max_length": 99}' for name in ("poet", "clerk")}


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        body = OBJECTS.get(key) if key else _listing(dict(parse_qsl(url.query)))
        self.send_response(200 if body else 404)
        body = body or b"<Error><Code>NoSuchKey</Code></Error>"
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _listing(query):
    prefix = query.get("prefix", "")
    keys = [key for key in OBJECTS if key.startswith(prefix)]
    if "delimiter" in query:
        folders = sorted({key.rpartition("/")[0] for key in keys})
        entries = [f"<CommonPrefixes><Prefix>{name}/</Prefix></CommonPrefixes>" for name in folders]
    else:
        entries = [
            f"<Contents><Key>{key}</Key><Size>{len(OBJECTS[key])}</Size></Contents>" for key in keys
        ]
    return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


@contextlib.contextmanager
def bucket():
    """Yields the variables that point AWS's clients at it, and at nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        server.shutdown()
