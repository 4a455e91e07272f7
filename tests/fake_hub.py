"""A server on 127.0.0.1 that answers the requests that huggingface_hub makes for a dataset repository.

Like the hub, it serves small files itself, and redirects parquet and MP4 files to their storage.
"""

import collections
import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import pytest


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit) -> (commit, {path: content})
        self.requests = []  # (method, URL path)
        self.downloads = collections.Counter()  # Whole or partial, by path in the repository.
        self.faults = collections.defaultdict(list)  # (method, path in the repository) -> statuses or "cut", in turn.
        self.on_download = lambda path: None

    def publish(self, repository, folder, branch="main"):
        """Makes a commit of the folder as it is now, and returns its hash."""
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files
        return commit

    def episode_downloads(self):
        return {path: count for path, count in self.downloads.items() if not path.startswith("meta/")}


class _Handler(http.server.BaseHTTPRequestHandler):
    ROUTE = re.compile(r"/(?:api/|storage/)?datasets/([^/]+/[^/]+)/(resolve|tree|paths-info)/([^/]+)/?(.*)")

    def do_GET(self):
        hub, url = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests.append((self.command, url))
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if not (match := self.ROUTE.fullmatch(url)):
            return self.reply(404)
        repository, action, revision, path = map(urllib.parse.unquote, match.groups())
        if all(repository != known for known, _ in hub.revisions):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (repository, revision) not in hub.revisions:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        faults = hub.faults[self.command, path]
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            return self.reply(fault, headers={"RateLimit": '"resolvers";r=0;t=17'} if fault == 429 else {})
        if action == "resolve":
            return self.send_file(url, path, files.get(path), commit, cut=fault == "cut")
        names = form["paths"] if action == "paths-info" else [name for name in files if name.startswith(path + "/")]
        entries = [
            {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
            for name in names
            if name in files
        ]
        self.reply(200, json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, url, path, content, commit, *, cut):
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        if path.endswith((".parquet", ".mp4")) and not url.startswith("/storage"):
            storage = f"{self.server.url}/storage{url}"
            headers |= {"Location": storage, "X-Linked-Etag": etag, "X-Linked-Size": len(content)}
            return self.reply(302, headers=headers)
        if self.command == "GET":
            self.server.downloads[path] += 1
            self.server.on_download(path)
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.reply(206 if start else 200, content[start:], headers | {"ETag": etag}, cut=cut)

    def reply(self, status, body=b"", headers=None, *, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(home):
    """Starts a hub, and points the client at it in this process and in those that it starts."""
    from huggingface_hub import constants, hf_api

    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}.items():
            patch.setenv(name, str(value))
        # The client reads its environment once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
