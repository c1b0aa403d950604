"""Read and migrate the files that frameworks.py saved, and use each dependency on the way."""

import contextlib
import gc
import http.server
import io
import os
import re
import sys
import threading
from importlib import metadata
from pathlib import Path

import numpy as np

import tf2torch
from tf2torch.cli import main
from tf2torch.cli.terminal import progress_bar

KERNEL = np.load("expected.npy")
RULE = 'version: 1\nrules: [{from: w, to: w, ops: [{rearrange: "a b -> b a"}]}]\n'


def holds_kernel(source):
    with tf2torch.read(source) as checkpoint:
        arrays = list(checkpoint.values())
    return any(np.array_equal(array, kernel) for array in arrays for kernel in (KERNEL, KERNEL.T))


# Some releases of protobuf crash if a collection falls within the building of a message class.
thresholds = gc.get_threshold()
gc.set_threshold(1)
tf2torch.read("sources/v1.ckpt").close()
gc.set_threshold(*thresholds)

for source in sorted(Path("sources").iterdir()):
    assert holds_kernel(source), source
    print(f"read {source.name}")
for mapping in Path("mappings").iterdir():
    tf2torch.migrate(f"sources/{mapping.stem}", mapping=mapping, output=f"{mapping.stem}.safetensors")
    assert main(["diff", f"{mapping.stem}.safetensors", f"sources/{mapping.stem}.pt"]) == 0

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["no_proxy"] = "127.0.0.1"
for name in ("m.keras", "ckpt/m", "saved/"):
    assert holds_kernel(f"http://127.0.0.1:{server.server_port}/sources/{name}"), name

Path("w.yaml").write_text(RULE)
for dtype, error in (("float16", 2**-11), ("bfloat16", 2**-8), ("float8_e4m3fn", 2**-4)):
    assert main(["migrate", "sources/tfjs", "--mapping", "w.yaml", "--dtype", dtype, "-o", f"{dtype}.pt"]) == 0
    cast = tf2torch.read(f"{dtype}.pt")["w"]
    assert cast.dtype.name == dtype
    np.testing.assert_allclose(cast.astype("float32"), KERNEL.T, rtol=error, atol=error / 64)

for shell in ("bash", "zsh", "fish", "tcsh"):
    with contextlib.redirect_stdout(io.StringIO()) as script:
        assert main(["completion", shell]) == 0
    assert "mapping" in script.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


os.environ["TERM"] = "xterm"
with contextlib.redirect_stderr(Terminal()) as terminal, progress_bar("Writing") as update:
    update(1, 2)
assert "Writing" in terminal.getvalue()

needed = {re.match(r"[\w-]+", line)[0].lower() for line in metadata.requires("tf2torch") if "extra ==" not in line}
files = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
unused = [name for name in needed if files.isdisjoint(str(file.locate()) for file in metadata.files(name))]
assert not unused, f"Nothing here uses {unused}."
