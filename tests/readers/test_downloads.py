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

import fsspec
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import tf2torch
from tests.support import assert_same_bits, flip_bit, random_tensors, save_named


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

    def start(listing=True):
        class Handler(http.server.SimpleHTTPRequestHandler):
            def list_directory(self, path):
                return super().list_directory(path) if listing else self.send_error(404)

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


@pytest.mark.parametrize("listing", [True, False])
def test_web_urls(site, serve, listing):
    address = serve(listing)
    for name in [*NAMES, "w.safetensors?download=1"]:
        assert_opens(f"{address}/{name.replace(' ', '%20')}", site[1])
    with pytest.raises(tf2torch.SourceError, match="Found nothing at http"):
        tf2torch.read(f"{address}/absent.h5")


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
