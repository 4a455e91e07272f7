"""A server on 127.0.0.1 that answers the requests that huggingface_hub makes for a dataset repository.

Like the hub, it serves small files itself, and redirects parquet and MP4 files to their storage. With `xet` it also
offers those by their hash, in the protocol that the hf_xet client speaks.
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
        self.faults = collections.defaultdict(list)  # (method, path in the repository) -> statuses, "cut", "garbled".
        self.xet = False
        self.gate = None  # The one token whose account has accepted the terms, if there are any.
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
    ROUTE = re.compile(r"/(?:api/|storage/)?datasets/([^/]+/[^/]+)/(\w[\w-]*)/?([^/]*)/?(.*)")

    def do_GET(self):
        hub, url = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests.append((self.command, url))
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if url.startswith("/xet/"):
            return self.send_xet(*url.split("/")[-2:])
        if not (match := self.ROUTE.fullmatch(url)):
            return self.reply(404)
        repository, action, revision, path = map(urllib.parse.unquote, match.groups())
        if all(repository != known for known, _ in hub.revisions):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if action == "refs":
            refs = [
                {"name": name, "ref": f"refs/tags/{name}", "targetCommit": commit}
                for (known, name), (commit, _) in hub.revisions.items()
                if known == repository and name != commit
            ]
            return self.reply(200, json.dumps({"branches": [], "converts": [], "tags": refs}).encode())
        token = self.headers.get("Authorization")
        is_gated = action in ("resolve", "xet-read-token") and not url.startswith("/storage")
        if hub.gate and is_gated and token != f"Bearer {hub.gate}":
            return self.reply(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        if (repository, revision) not in hub.revisions:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        is_redirect = action == "resolve" and path.endswith((".parquet", ".mp4")) and not url.startswith("/storage")
        faults = [] if is_redirect else hub.faults[self.command, path]
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            return self.reply(fault, headers={"RateLimit": '"resolvers";r=0;t=17'} if fault == 429 else {})
        if action == "resolve":
            return self.send_file(url, path, files.get(path), commit, fault)
        if action == "xet-read-token":
            grant = {"Cas-Url": f"{hub.url}/xet", "Access-Token": "granted", "Token-Expiration": 1 << 40}
            return self.reply(200, b"{}", {f"X-Xet-{name}": value for name, value in grant.items()})
        names = form["paths"] if action == "paths-info" else [name for name in files if name.startswith(path + "/")]
        if action == "tree" and not names:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        self.reply(200, json.dumps([self.entry(name, files[name]) for name in names if name in files]).encode())

    do_HEAD = do_POST = do_GET

    def entry(self, path, content):
        entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        if path.endswith((".parquet", ".mp4")):
            digest = hashlib.sha256(content).hexdigest()
            entry["lfs"] = {"size": len(content), "oid": digest, "pointerSize": 130}
            entry |= {"xetHash": digest} if self.server.xet else {}
        return entry

    def send_xet(self, kind, digest):
        """Each file is one uncompressed chunk in a block of its own."""
        stored = (pair for _, files in self.server.revisions.values() for pair in files.items())
        found = next((pair for pair in stored if hashlib.sha256(pair[1]).hexdigest() == digest), None)
        if not found or "/v2/" in self.path:
            return self.reply(404)
        path, content = found
        if kind == "blocks":
            self.server.downloads[path] += 1
            return self.reply(206, 2 * (b"\0" + len(content).to_bytes(3, "little")) + content)
        if int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) >= len(content):
            return self.reply(416)
        chunks, url = {"start": 0, "end": 1}, f"{self.server.url}/xet/blocks/{digest}"
        answer = {
            "offset_into_first_range": 0,
            "terms": [{"hash": digest, "unpacked_length": len(content), "range": chunks}],
            "fetch_info": {digest: [{"range": chunks, "url": url, "url_range": {"start": 0, "end": len(content) + 7}}]},
        }
        self.reply(200, json.dumps(answer).encode())

    def send_file(self, url, path, content, commit, fault):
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
        content = content[::-1] if fault == "garbled" else content
        self.reply(206 if start else 200, content[start:], headers | {"ETag": etag}, cut=fault == "cut")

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
        patch.delenv("HF_TOKEN", raising=False)
        patch.setenv("HF_XET_TELEMETRY_ENABLED", "false")
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_TOKEN_PATH": home / "token"}.items():
            patch.setenv(name, str(value))
        # The client reads its environment once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        patch.setattr(constants, "HF_HUB_DISABLE_XET", False)  # Xet's address, too, comes from this server.
        patch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
