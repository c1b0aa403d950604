"""The command, except that writing STALL_AT never ends. The rank that gets there leaves its process id behind."""

import os
import time
from pathlib import Path

from tf2torch.cli import run
from tf2torch.writers.safetensors import SafetensorsFile

STALL_AT = "h.1.mlp.c_proj.weight"
write_whole = SafetensorsFile.write_whole


def stall(file, tensors):
    for key, values in tensors.items():
        if key.endswith(STALL_AT):
            Path("pid.new").write_text(str(os.getpid()))
            Path("pid.new").rename("pid")
            time.sleep(300)
        write_whole(file, {key: values})


if __name__ == "__main__":
    SafetensorsFile.write_whole = stall
    run()
