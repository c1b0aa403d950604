"""Convert a source's weights to a PyTorch state dict, as a mapping says.

examples:
  tf2torch migrate model.keras --model net.py:Net
  tf2torch migrate --mapping centernet.yaml
  tf2torch migrate ckpt/ --mapping net.yaml --model net.py:Net -o net.pt --wrap state_dict
  tf2torch migrate model.keras --mapping net.yaml --model net.py:Net --verify
  tf2torch migrate ckpt/ --mapping net.yaml --dtype bfloat16 --dry-run
  tf2torch migrate transformers_dir/ -o ported/
  tf2torch migrate export/ --model net.py:Net --lora separate -o ported/
  torchrun --standalone --nproc-per-node 4 -m tf2torch migrate ckpt/ --mapping net.yaml -o ported/ --resume
"""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from tf2torch.cli import options
from tf2torch.cli.options import add_infer_options
from tf2torch.cli.terminal import FAILURES, exit_status, progress_bar, report_failure

if TYPE_CHECKING:
    from tf2torch.distributed.team import Team


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_mapping(parser, default="infer it from --model, verify it, and save it beside OUT")
    text = "a .safetensors, .pt, .pth, .bin or Lightning .ckpt file, or else a folder (default: M with .safetensors)"
    options.takes_path(parser.add_argument("-o", "--output", metavar="OUT", help=text))
    options.add_model(parser, "check keys, shapes and ties against this torch model")
    parser.add_argument("--dtype", metavar="D", help="cast floats, for example to float16 or bfloat16")
    parser.add_argument("--ema", action="store_true", help="take the weights' moving averages")
    parser.add_argument("--optimizer", action="store_true", help="also write the optimizer's state, to resume training")
    text = "the torch optimizer's class and settings, where the source stores none; implies --optimizer"
    parser.add_argument("--optimizer-args", metavar="JSON", type=options.json_object, help=text)
    parser.add_argument("--wrap", metavar="KEY", help="nest the state dict under KEY in a torch file")
    parser.add_argument("--extra", metavar="JSON", type=options.json_object, help="entries to store beside KEY")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="of a folder's files (default: 5GB)")
    parser.add_argument("--with-context", action="store_true", help="write OUT/weights, and OUT/context for audits")
    text = "write a file for each of N ranks, split as the mapping's `tensor_parallel` says"
    parser.add_argument("--tensor-parallel", metavar="N", type=options.positive, help=text)
    parser.add_argument("--resume", action="store_true", help="continue a folder, keeping the shards that prove right")
    parser.add_argument("--dry-run", action="store_true", help="check and print the plan; write nothing")
    parser.add_argument(
        "--force", action="store_true", help="replace OUT, or the model in it; a run without this lists the files"
    )
    text = "compare the model with TensorFlow first, and write no weights that may be wrong; needs --model"
    parser.add_argument("--verify", action="store_true", help=text)
    text = "verify, and fail if the pass has a condition, or leaves a layer, an output or a choice unchecked"
    parser.add_argument("--strict", action="store_true", help=text)
    group = parser.add_argument_group("LoRA")
    text = "merge the factors into their kernels (the default), or write a PEFT adapter into OUT/hf_adapter"
    group.add_argument("--lora", choices=["merge", "separate"], default="merge", help=text)
    group.add_argument(
        "--lora-alpha", metavar="N", type=float, help="Keras' lora_alpha, where the source does not show it"
    )
    options.takes_path(group.add_argument("--adapter", metavar="FILE", help="KerasHub's .lora.h5 for these weights"))
    add_infer_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on our cores
        if arguments.mapping and arguments.owns_process:
            gc.disable()  # only a model's code leaves cycles behind; the plan stays alive to the end
    from tf2torch.distributed.groups import Launch, is_launched
    from tf2torch.distributed.team import Team

    if not is_launched():
        return _run(arguments, Team())
    launch = Launch()
    try:
        with launch.team.together():
            status = _run(arguments, launch.team)
            sys.stdout.flush()  # before any rank exits
        return status
    except FAILURES as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's, now that another rank has ended
        return report_failure(error) if launch.should_report() else exit_status(error)
    finally:
        launch.leave()


def _run(arguments: argparse.Namespace, team: Team) -> int:
    from tf2torch.api.keywords import with_flags
    from tf2torch.api.migrate import migrate
    from tf2torch.api.summary import as_text

    keywords = options.keywords_for(migrate, arguments)
    if arguments.optimizer_args is not None:
        keywords["optimizer"] = arguments.optimizer_args
    with redirect_stdout(sys.stderr), progress_bar("Migrating", team.leads) as progress:  # models may print
        summary = with_flags(migrate)(**keywords, group=team, progress=progress)
    if team.leads:
        print(as_text(summary, with_plan=arguments.dry_run))
    return 0 if summary else 1
