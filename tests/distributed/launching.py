"""Real torchrun, on gloo over loopback."""

import os
import socket
import subprocess
import sys

from tests.support import ROOT


def start(ranks, folder, *command):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    arguments = [sys.executable, "-m", "tests.distributed.launching", f"--nproc-per-node={ranks}", *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(arguments, cwd=folder, env=os.environ | settings, text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def torchrun(ranks, folder, *command):
    return finish(start(ranks, folder, *command))


if __name__ == "__main__":
    from torch.distributed import TCPStore, run

    # torchrun's own store would listen on every interface. It shares one that this process has opened already.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    run.main([f"--master-addr={host}", f"--master-port={port}", f"--local-addr={host}", *sys.argv[1:]])
