import bz2
import functools
import http.server
import io
import os
import shutil
import tarfile
import tempfile
import threading
import zipfile

import aiohttp
import fsspec
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from safetensors.numpy import save_file

import tf2torch
from tests.support import assert_same_bits, flip_bit, random_tensors, save_named
from tf2torch.readers.finding import archives, remote


@pytest.fixture
def site(tmp_path, rng, monkeypatch):
    """A folder of sources that all hold the same `w`. Whatever is unpacked must be gone afterwards."""
    tensors = random_tensors(rng, {"w": (30, 20)})
    root, scratch = tmp_path / "site", tmp_path / "scratch"
    save_named(root / "my run/model.ckpt-5", {"w": tensors["w"] + 1})
    save_named(root / "my run/model.ckpt-10", tensors)
    (root / "my run/checkpoint").write_text('model_checkpoint_path: "model.ckpt-10"')
    module = tf.Module()
    module.w = tf.Variable(tensors["w"])
    tf.saved_model.save(module, str(root / "exported"))
    save_file(tensors, root / "w.safetensors")
    (root / "w.bz2").write_bytes(bz2.compress((root / "w.safetensors").read_bytes()))
    for kind in ("gztar", "tar", "zip", "xztar"):
        shutil.make_archive(root / "run", kind, root, "my run")
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield root, tensors["w"]
    assert not list(scratch.iterdir())


@pytest.fixture
def serve(site):
    servers = []

    def start(listing=True, missing=404, answer=None):
        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                if not (answer and answer(self)):
                    super().do_GET()

            def list_directory(self, path):
                return super().list_directory(path) if listing else self.send_error(404)

            def send_error(self, *_):
                super().send_error(missing)

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site[0]))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def assert_opens(source, expected):
    with tf2torch.read(source) as checkpoint:
        assert_same_bits(checkpoint["w"], expected)
        assert "tf2torch-" not in checkpoint.location


def test_archives(site):
    for name in ("run.tar.gz", "run.tar", "run.zip", "run.tar.xz", "w.bz2"):
        assert_opens(site[0] / name, site[1])


NAMES = ["run.tar.gz", "w.safetensors", "exported", "exported/saved_model.pb", "my run", "my run/", "my run/checkpoint"]
NAMES += [f"my run/model.ckpt-10{suffix}" for suffix in ("", ".index", ".data-00000-of-00001")]


def test_memory_urls(site):
    memory = fsspec.filesystem("memory")
    memory.put(str(site[0]), "/site", recursive=True)
    for name in [*NAMES, "my run/model.ckpt"]:
        assert_opens(f"memory://site/{name}", site[1])
    memory.rm("/site", recursive=True)


@pytest.mark.parametrize(("listing", "missing"), [(True, 404), (False, 404), (False, 403)])
def test_web_urls(site, serve, listing, missing):
    address = serve(listing, missing)
    for name in [*NAMES, "w.safetensors?download=1"]:
        assert_opens(f"{address}/{name.replace(' ', '%20')}", site[1])
    with pytest.raises(tf2torch.SourceError, match="Found nothing at" if missing == 404 else r"absent\.h5: .* 403"):
        tf2torch.read(f"{address}/absent.h5")


@pytest.mark.parametrize(("source", "denied"), [("my%20run/", "-10.index"), ("exported", "data-00000-of-00001")])
def test_denied_file_that_is_known_to_exist_is_not_skipped(serve, source, denied):
    address = serve(missing=403, answer=lambda request: request.path.endswith(denied) and not request.send_error())
    with pytest.raises(tf2torch.SourceError, match=f"{denied}: the server answered 403"):
        tf2torch.read(f"{address}/{source}")


def test_download_lasts_while_data_comes_and_no_longer(site, serve, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.2)
    sessions, released = [], threading.Event()
    create = aiohttp.ClientSession
    monkeypatch.setattr(aiohttp, "ClientSession", lambda **given: sessions.append(create(**given)) or sessions[-1])

    def stall(request):
        if request.path == "/midway":
            request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nsome")
        return released.wait()

    address = serve(answer=stall)
    try:
        for name in ("midway", "silent"):
            with pytest.raises(tf2torch.SourceError, match=r"sent nothing for 0\.2 seconds"):
                tf2torch.read(f"{address}/{name}")
    finally:
        released.set()
    assert [session.timeout.total for session in sessions] == [None]


ANSWERS = {
    "too many redirects": "302 Found\r\nLocation: /m.h5?signature=SECRET",
    "Cannot fetch": "302 Found\r\nLocation: ftp://me:SECRET@127.0.0.1/m.h5?signature=SECRET",
    "answered 500": "500 SECRET",
    "answered 403": "403 Forbidden",
    "cut off": "200 OK\r\nContent-Length: 100",
    "Found nothing": "404 Not Found",
}


@pytest.mark.parametrize("expected", ANSWERS)
def test_failed_download_shows_no_secret(serve, expected):
    address = serve(answer=lambda request: request.wfile.write(f"HTTP/1.0 {ANSWERS[expected]}\r\n\r\n".encode()))
    with pytest.raises(tf2torch.SourceError, match=expected) as raised:
        tf2torch.read(f"{address}/m.h5?token=SECRET&b=a SECRET".replace("//", "//me:SECRET@"))
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:SECRET/SECRET@127.0.0.1/m.h5",
        "http://me:SECRET#SECRET@127.0.0.1/m.h5",
        "http://[::1/m.h5?token=SECRET",
        "http:/me:SECRET@127.0.0.1/m.h5?token=SECRET",
        "cache::http://127.0.0.1/m.h5?token=SECRET",
        "memory://me:SECRET/SECRET@absent/m.h5?token=SECRET",
    ],
)
def test_mistyped_url_shows_no_secret(url):
    with pytest.raises(tf2torch.SourceError) as raised:
        tf2torch.read(url)
    assert "SECRET" not in str(raised.value)


def test_outputs_hold_no_secret(serve, cli, tmp_path):
    url = f"{serve()}/run.zip?token=SECRET".replace("//", "//me:SECRET@")
    (tmp_path / "m.yaml").write_text("version: 1\nrules: [{from: w, to: w}]")
    for command in (["tree"], ["diff", url], ["migrate", "--mapping", "m.yaml", "-o", "out/", "--with-context"]):
        result = cli(*command, url)
        assert result.status == 0
        assert "SECRET" not in result.out + result.err
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    assert b"127.0.0.1" in written
    assert b"SECRET" not in written


def test_remote_dumps_count_only_where_there_is_no_model(site, serve):
    root, values = site
    (root / "dump/a/b/c/d/e/f").mkdir(parents=True)
    for name in ("dump/w", "dump/a/b/c/d/e/f/w", "my run/input"):
        np.save(root / name, values)
    requested = []
    address = serve(answer=lambda request: requested.append(request.path))
    assert_opens(f"{address}/my%20run/", values)
    assert not any("input" in path for path in requested)
    with tf2torch.read(f"{address}/dump/") as checkpoint:
        assert sorted(checkpoint) == ["a/b/c/d/e/f/w", "w"]


@pytest.mark.parametrize("listing", [True, False])
def test_remote_architecture_brings_its_weights(site, serve, listing):
    model = tf_keras.Sequential([tf_keras.Input((30,)), tf_keras.layers.Dense(20, use_bias=False, name="fc")])
    model.set_weights([site[1]])
    model.save_weights(site[0] / "net.h5")
    (site[0] / "net.json").write_text(model.to_json())
    with tf2torch.read(f"{serve(listing)}/net.json") as checkpoint:
        assert_same_bits(checkpoint["fc/kernel"], site[1])


def test_error_page(site, serve):
    (site[0] / "model.h5").write_text("<!doctype html><p>Sign in")
    with pytest.raises(tf2torch.SourceError, match="HTML"):
        tf2torch.read(f"{serve()}/model.h5")


@pytest.mark.parametrize("name", ["run.tar.gz", "run.tar", "run.zip", "w.bz2"])
def test_cut_off_archive(site, name):
    os.truncate(site[0] / name, (site[0] / name).stat().st_size // 3 // 512 * 512)
    with pytest.raises(tf2torch.SourceError, match="cut off"):
        tf2torch.read(site[0] / name)


def test_gzip_checksum_is_checked(site):
    flip_bit(site[0] / "run.tar.gz", -6)
    with pytest.raises(tf2torch.SourceError, match="corrupt"):
        tf2torch.read(site[0] / "run.tar.gz")


@pytest.mark.parametrize("kind", ["member", "absolute", "symlink", "hardlink", "zip"])
def test_archive_cannot_reach_outside(site, tmp_path, kind):
    outside, path = tmp_path / "escaped", tmp_path / "bad"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("../../escaped", "x")
    else:
        member = tarfile.TarInfo({"member": "../../escaped", "absolute": str(outside)}.get(kind, "w.safetensors"))
        if kind.endswith("link"):
            member.type = tarfile.SYMTYPE if kind == "symlink" else tarfile.LNKTYPE
            member.linkname = str(site[0] / "w.safetensors")
        with tarfile.open(path, "w:gz") as archive:
            archive.addfile(member, io.BytesIO())
    with pytest.raises(tf2torch.SourceError, match="does not stay inside"):
        tf2torch.read(path)
    assert not outside.exists()


@pytest.mark.parametrize("name", ["run.tar.gz", "run.zip"])
def test_too_many_members_are_refused_before_they_are_written(site, monkeypatch, name):
    monkeypatch.setattr(archives, "_MANY_MEMBERS", 1)
    assert_opens(site[0] / name, site[1])
    monkeypatch.setattr(archives, "MAX_MEMBERS", 4)
    monkeypatch.delattr(archives._Unpacker, "_write")
    with pytest.raises(tf2torch.SourceError, match="more than 4 members"):
        tf2torch.read(site[0] / name)


def test_claimed_size_is_refused_before_unpacking(tmp_path):
    member = tarfile.TarInfo("model.h5")
    member.size = 1 << 40
    (tmp_path / "bomb.tar").write_bytes(member.tobuf() + bytes(2048))
    with pytest.raises(tf2torch.SourceError, match="claims to expand"):
        tf2torch.read(tmp_path / "bomb.tar")


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("damage", ["bit", "zeroed", "cut before", "cut within"])
def test_damaged_tar_header_hides_no_member(site, tmp_path, tar_format, damage):
    path = tmp_path / "run.tar"
    with tarfile.open(path, "w", format=tar_format) as archive:
        archive.add(site[0] / "my run", "run")
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        headers = {at for member in archive.getmembers()[1:] for at in (member.offset, member.offset_data - 512)}
    for at in headers:
        before, after = whole[:at], whole[at:]
        ends = {"bit": bytes([after[0] ^ 1]) + after[1:], "zeroed": bytes(512) + after[512:], "cut within": after[:99]}
        path.write_bytes(before + ends.get(damage, b""))
        with pytest.raises(tf2torch.SourceError, match="cut off or corrupt"):
            tf2torch.read(path)
