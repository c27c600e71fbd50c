"""moto's S3 server on the loopback address, with slow and failing replies on request."""

import contextlib
import itertools
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3

BUCKET = "speech"
KEY_ID = "AKIAW2VLOOPBACKONLY0"
SECRET = "a-secret-that-must-stay-unwritten"


@dataclass
class Store:
    folder: Path
    endpoint: str

    @property
    def environment(self) -> dict[str, str]:
        """With these, no client looks for credentials or a server anywhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __post_init__(self) -> None:
        session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
        self._client = session.client("s3", endpoint_url=self.endpoint)
        self._client.create_bucket(Bucket=BUCKET)

    def upload(self, folder: Path, prefix: str) -> str:
        """Returns its s3:// URL. It can also be read from `endpoint`, without credentials."""
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            key = f"{prefix}/{file.relative_to(folder)}"
            self._client.put_object(
                Bucket=BUCKET, Key=key, Body=file.read_bytes(), ACL="public-read"
            )
        return f"s3://{BUCKET}/{prefix}"

    def behave(self, latency: float = 0.0, faults: str = "") -> None:
        """`faults` is what reads meet in turn: ok, 503, 403, hang, cut, or whole for no range."""
        scratch = self.folder / "next.json"
        scratch.write_text(json.dumps([latency, faults.split() or ["ok"]]))
        scratch.replace(self.folder / "behaviour.json")

    def requests(self) -> list[list[str]]:
        """Each one so far, as its method, path and range."""
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]


@contextlib.contextmanager
def object_store(folder: Path) -> Iterator[Store]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "behaviour.json").write_text(json.dumps([0, ["ok"]]))
    command = [sys.executable, __file__, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield Store(folder, f"http://127.0.0.1:{int(server.stdout.readline())}")
        finally:
            server.kill()


def _serve(folder: Path) -> None:
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    s3 = create_backend_app("s3")
    turns = itertools.count()

    def app(request: dict[str, Any], start_response: Any) -> Any:
        latency, faults = json.loads((folder / "behaviour.json").read_text())
        asked = [request["REQUEST_METHOD"], request["PATH_INFO"], request.get("HTTP_RANGE", "")]
        with (folder / "log").open("a") as log:
            log.write(json.dumps(asked) + "\n")
        fault = faults[next(turns) % len(faults)]
        time.sleep(30 if fault == "hang" else latency)
        if fault.isdigit():  # as real servers do, it repeats the credentials that it was sent
            start_response(f"{fault} Refused", [])
            code = "AccessDenied" if fault == "403" else "SlowDown"
            said = request.get("HTTP_AUTHORIZATION", "")
            return [f"<Error><Code>{code}</Code><Message>{said}</Message></Error>".encode()]
        if fault == "whole":
            request.pop("HTTP_RANGE", None)
        body = b"".join(s3(request, start_response))
        return [body[: len(body) // 2] if fault == "cut" else body]

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    _serve(Path(sys.argv[1]))
