"""Each client against one small loopback server that speaks HTTP, S3 and Google's JSON API."""

import errno
import gzip
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec.config
import pytest

from tests.data.packing import CLIPS, TEXTS, assert_holds, contents
from w2v.data.workers import WorkerPool
from w2v.utils import remote
from w2v.utils.process import on_heartbeat

pytestmark = pytest.mark.forks

NOW = "Sun, 06 Nov 1994 08:49:37 GMT"  # the server's clock
PAGE = 2  # objects
TEXT = b"a line of a list\n" * 500
SECRET = "a-secret-in-a-reply"


class Handler(BaseHTTPRequestHandler):
    """`server.fault(query)` gives None, or a status and a Retry-After.

    gcsfs asks for a status with several requests at once, and the slower ones may arrive at any
    later time. So a read has "range" in its query, and tests that count requests count only reads.
    """

    def do_GET(self):
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        if wanted := self.headers["Range"]:
            query["range"] = wanted
        self.server.queries.append(query)
        if fault := self.server.fault(query):
            status, retry_after = fault
            return self.reply(status, SECRET.encode(), {"Retry-After": retry_after})
        is_google = "/storage/v1/" in address.path
        key = unquote(address.path.partition("/speech/o" if is_google else "/speech")[2][1:])
        if not key:
            return self.reply(200, self.listing(query, is_google).encode())
        if key not in self.server.objects:
            return self.reply(404, b"")
        data = self.server.objects[key]
        if is_google and "alt" not in query:
            return self.reply(200, json.dumps(self.resource(key)).encode())
        if data is TEXT and "gzip" in self.headers.get("Accept-Encoding", ""):
            return self.reply(200, gzip.compress(data), {"Content-Encoding": "gzip"})
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.reply(206, data[first : last + 1])
        return self.reply(200, data, {"ETag": "v1"})

    do_HEAD = do_GET

    def resource(self, key):
        return {"name": key, "size": str(len(self.server.objects[key])), "etag": "v1"}

    def listing(self, query, is_google):
        keys = sorted(key for key in self.server.objects if key.startswith(query.get("prefix", "")))
        end = token_of(query) + PAGE
        rows = [self.resource(key) for key in keys[end - PAGE : end]]
        has_more = end < len(keys)
        if is_google:
            following = {"nextPageToken": str(end)} if has_more else {}
            return json.dumps({"kind": "storage#objects", "items": rows, **following})
        entry = "<Contents><Key>{name}</Key><Size>{size}</Size><ETag>{etag}</ETag></Contents>"
        body = "".join(entry.format(**row) for row in rows)
        if has_more:
            body += "<IsTruncated>true</IsTruncated>"
            body += f"<NextContinuationToken>{end}</NextContinuationToken>"
        return f"<ListBucketResult>{body}</ListBucketResult>"

    def reply(self, status, body, headers=None):
        self.send_response_only(status)
        for name, value in {"Date": NOW, "Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def token_of(query):
    return int(query.get("pageToken") or query.get("continuation-token") or 0)


@pytest.fixture
def store(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects = {"list.txt": TEXT}
    server.queries = []
    server.handle_error = lambda *_: None  # a client that passed its deadline has hung up
    server.fault = lambda query: None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.roots = {"http": f"{endpoint}/speech", "s3": "s3://speech", "gs": "gs://speech"}

    # No client may look for credentials, or reach anything but this server. Even an anonymous
    # gcsfs asks a cloud machine's metadata server where it runs, unless its telemetry is off.
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": endpoint})
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True, "endpoint_url": endpoint})
    for name in ("GCSFS_NO_TELEMETRY", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    connect = socket.socket.connect

    def connect_to_server_only(connection, address):
        assert address == server.server_address
        return connect(connection, address)

    def refuse_grpc(*_, **__):
        pytest.fail("A gRPC channel does not survive a fork.")

    monkeypatch.setattr(socket.socket, "connect", connect_to_server_only)
    monkeypatch.setattr("grpc.aio.secure_channel", refuse_grpc)
    monkeypatch.setattr("grpc.aio.insecure_channel", refuse_grpc)
    monkeypatch.setenv("W2V_REMOTE_CACHE_GB", "0")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    remote.forget()
    yield server
    remote.forget()
    server.shutdown()
    server.server_close()


@pytest.fixture
def sleeps(monkeypatch):
    """The seconds of each sleep between attempts, which then takes no time."""
    seconds = []
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


def test_forked_readers_read_googles_store_after_their_parent_has(store):
    import gcsfs.core

    table = "id,path,text\n" + "".join(f"{n},{n}.flac,{text}\n" for n, text in TEXTS.items())
    store.objects |= {f"loose/{name}.flac": data for name, data in CLIPS.items()}
    store.objects["loose/metadata.csv"] = table.encode()
    assert type(remote._client("gs://speech", 20)) is gcsfs.core.GCSFileSystem
    url = "gs://speech/list.txt"
    assert remote.read_range(url, 0, 6) == TEXT[:6]
    with WorkerPool(lambda start: remote.read_range(url, start, 6), 2, 30) as pool:
        assert dict(pool.map([1, 2, 3])) == {start: TEXT[start : start + 6] for start in (1, 2, 3)}
    assert_holds(contents("gs://speech/loose"))


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("scheme", ["http", "gs"])
def test_a_refusal_blames_the_credentials_and_is_not_retried(scheme, status, store, sleeps):
    url = f"{store.roots[scheme]}/list.txt"
    remote.status(url)
    store.fault = lambda query: (status, None)
    with pytest.raises(PermissionError, match="check the credentials") as refusal:
        remote.read_range(url, 0, 6)
    reads = [query for query in store.queries if "range" in query]
    assert len(reads) == 1 and SECRET not in str(refusal.value)
    remote.forget()
    with pytest.raises(PermissionError):
        remote.status(url)
    assert not sleeps


@pytest.mark.parametrize(
    ("status", "retry_after", "seconds"),
    [
        (429, "6", 6),
        (503, "Sun, 06 Nov 1994 08:49:46 GMT", 9),
        (503, "Sunday, 06-Nov-94 08:49:46 GMT", 9),
        (503, "Sun Nov  6 08:49:46 1994", 9),
        (429, "Sun, 06 Nov 1994 08:00:00 GMT", 1),
    ],
)
@pytest.mark.parametrize("scheme", ["http", "s3", "gs"])
def test_a_busy_store_is_given_the_time_that_it_asks_for(
    scheme, status, retry_after, seconds, store, sleeps
):
    url = f"{store.roots[scheme]}/list.txt"
    store.fault = lambda query: (status, retry_after) if sum(sleeps) < seconds - 0.01 else None
    assert remote.status(url).st_size == len(TEXT)
    assert sum(sleeps) == pytest.approx(seconds)

    sleeps.clear()
    faults = [(status, retry_after)] * 7  # more than the attempts that other failures get
    store.fault = lambda query: faults.pop() if faults and "range" in query else None
    beats = [0.0]
    with on_heartbeat(lambda: beats.append(sum(sleeps))):
        assert remote.read_range(url, 3, 6) == TEXT[3:9]
    assert sum(sleeps) == pytest.approx(7 * seconds) and beats[-1] == sum(sleeps)
    assert max(beats[n] - beats[n - 1] for n in range(1, len(beats))) < 0.2


@pytest.mark.parametrize(
    ("retry_after", "seconds", "cause"),
    [
        ("50", 100, "asks for a wait of 50 s, and w2v waits 120 s in all"),
        ("3600", 0, "asks for a wait of 3600 s, and w2v waits 120 s in all"),
        ("0", 120, "asks for a wait of 1 s, and w2v waits 120 s in all"),
        ("soon", 4, "the store fails (HTTP 429), in 5 attempts"),
        ("-3", 4, "the store fails (HTTP 429), in 5 attempts"),
    ],
)
def test_waiting_for_a_busy_store_has_a_limit(retry_after, seconds, cause, store, sleeps):
    store.fault = lambda query: (429, retry_after)
    with pytest.raises(OSError) as failure:
        remote.status(f"{store.roots['http']}/list.txt")
    assert cause in failure.value.strerror and failure.value.errno != errno.ENOENT
    assert sum(sleeps) == pytest.approx(seconds)


@pytest.mark.optin
def test_a_wait_may_be_longer_than_the_loaders_timeout(store):
    url = f"{store.roots['http']}/list.txt"
    remote.status(url)
    store.queries.clear()
    store.fault = lambda query: (429, "2") if len(store.queries) == 1 else None
    with WorkerPool(lambda size: remote.read_range(url, 0, size), 1, timeout=1.5) as pool:
        worker = pool._workers[0].pid
        assert pool.submit(6).result() == TEXT[:6]
        assert pool._workers[0].pid == worker


def test_ranges_are_read_from_a_server_that_would_compress_them(store):
    assert remote.read_range(f"{store.roots['http']}/list.txt", 20, 30) == TEXT[20:50]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_each_page_of_a_listing_has_its_own_deadline_and_attempts(
    scheme, store, sleeps, monkeypatch
):
    root = store.roots[scheme]
    names = [f"a/clip {number}.wav" for number in range(7)]
    store.objects = dict.fromkeys([*names, "a/", "a/other.wav", "ab/clip.wav"], b"12345")
    alone = remote.status(f"{root}/{names[0]}")
    remote.forget()
    assert remote.files_under(f"{root}/a") == [f"{root}/{n}" for n in [*names, "a/other.wav"]]
    assert remote.status(f"{root}/{names[0]}") == alone
    assert len(remote.files_under(root, "a")) == 9

    attempts = dict.fromkeys((0, 2, 4, 6), 0)
    finished = threading.Event()

    def fault(query):
        token = token_of(query)
        attempts[token] += 1
        if token == 4 and attempts[token] == 1:
            finished.wait()
        return (400, None) if attempts[token] <= 2 else None

    store.fault = fault
    store.queries.clear()
    monkeypatch.setenv("W2V_REMOTE_TIMEOUT", "1")
    assert remote.files_under(f"{root}/a", "clip") == [f"{root}/{name}" for name in names]
    finished.set()
    tokens = list(map(token_of, store.queries))
    assert tokens == sorted(tokens) and min(attempts.values()) >= 3
