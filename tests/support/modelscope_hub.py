"""A small ModelScope hub on loopback, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.processes import ROOT

CLIENT = ROOT / ".venvs" / "modelscope"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}  # folders, by name
        self.downloads = []  # the names of files
        self.for_hugging_face = []  # requests that should have been for ModelScope

    def variables(self, cache):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "VLLM_USE_MODELSCOPE": "true",
            "PYTHONPATH": str(CLIENT),
            "MODELSCOPE_ENDPOINT": url,
            "MODELSCOPE_DOMAIN": url,
            "MODELSCOPE_CACHE": str(cache),
            "MODELSCOPE_HOME": str(cache),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # which asks a cloud for its region
            "HF_ENDPOINT": f"{url}/hugging-face",
            "HF_HUB_OFFLINE": "0",
        }


@contextmanager
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _entry(file):
    data = file.read_bytes()
    names = {"Name": file.name, "Path": file.name, "Type": "blob", "Revision": "1"}
    return names | {"Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path.startswith("/hugging-face"):
            self.server.for_hugging_face.append(url.path)
        parts = url.path.removeprefix("/api/v1/models/").split("/")
        folder, route = self.server.models.get("/".join(parts[:2])), "/".join(parts[2:])
        (name,) = parse_qs(url.query).get("FilePath", [""])
        if folder and route == "repo" and (folder / name).is_file():
            self.server.downloads.append(name)
            self._send(200, (folder / name).read_bytes())
        elif folder and route != "repo":  # one answer serves for the model, its files and branches
            revisions = {"Branches": [{"Revision": "master"}], "Tags": []}
            data = {"Files": list(map(_entry, sorted(folder.iterdir()))), "RevisionMap": revisions}
            self._send(200, json.dumps({"Code": 200, "Success": True, "Data": data}).encode())
        else:
            self._send(404, b'{"Code": 404, "Success": false, "Message": "not found"}')

    do_HEAD = do_GET

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
