"""Convert a source's weights to a PyTorch state dict, as a mapping says.

examples:
  tf2torch migrate model.keras --model net.py:Net
  tf2torch migrate --mapping centernet.yaml
  tf2torch migrate ckpt/ --mapping net.yaml --model net.py:Net -o net.pt --wrap state_dict
  tf2torch migrate ckpt/ --mapping net.yaml --dtype bfloat16 --dry-run
  tf2torch migrate tf_model.h5 --mapping net.yaml --model hf:config_dir -o ported/
  torchrun --standalone --nproc-per-node 4 -m tf2torch migrate ckpt/ --mapping net.yaml -o ported/ --resume
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.cli import options
from tf2torch.cli.options import add_infer_options, asks_to_infer, infer
from tf2torch.cli.terminal import FAILURES, exit_status, progress_bar, report_failure
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import printable

if TYPE_CHECKING:
    from tf2torch.distributed.team import Team
    from tf2torch.writers.inferred_mapping import InferredMapping
    from tf2torch.writers.output import Output

_LAYOUT = ("wrap", "extra", "max_shard_size", "with_context", "tensor_parallel", "resume")
# Causes that a setting of the torch model removes, which shows that the weights are right.
_MODEL_FAULTS = {"epsilon", "padding", "stride", "dilation", "pooling", "activation", "resize", "depth_to_space", "lrn"}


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
    add_infer_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on our cores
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
    team.agree({"use of --mapping": arguments.mapping is None})
    if arguments.mapping is None:
        return _infer_and_migrate(arguments, team)
    if asks_to_infer(arguments):
        raise Tf2TorchError("Hints, traces and recording serve to infer a mapping. Leave out those, or --mapping.")
    from tf2torch.mapping import load_mapping

    document = load_mapping(arguments.mapping)
    model = options.model_from(arguments, shapes_only=not document.keep)
    _migrate(arguments, arguments.source, document, model, arguments.output, team)
    return 0


def _infer_and_migrate(arguments: argparse.Namespace, team: Team) -> int:
    if arguments.model is None:
        raise Tf2TorchError("Pass --mapping with a mapping, or --model with the torch model to infer one from.")
    if arguments.tensor_parallel:
        raise Tf2TorchError(
            "--tensor-parallel needs --mapping. Write one with `tf2torch map`, and add `tensor_parallel`."
        )
    from tf2torch.api.migration import destination_for
    from tf2torch.frontends.torch.settings import has_transformers_config
    from tf2torch.readers import open_source
    from tf2torch.writers.changes import files_named
    from tf2torch.writers.inferred_mapping import InferredMapping, as_document

    model = options.model_from(arguments, shapes_only=False)
    layout = {name: getattr(arguments, name) for name in _LAYOUT}
    destination = destination_for(arguments.output, _name_of(model, arguments.model), **layout)
    destination.config = {} if has_transformers_config(model) else None
    with open_source(arguments.source) as checkpoint:
        given = files_named(arguments.model, arguments.trace, arguments.input, arguments.tf_model)
        destination.inputs = [*checkpoint.files, *given]
        side = InferredMapping(destination.path, destination.is_folder, destination.inputs)
        team.led(lambda: _check_changes(arguments, destination, side))
        saved, content, status, verdict = team.led(lambda: _infer(arguments, checkpoint, model, destination, side))
        if content is not None:
            _migrate(arguments, checkpoint, as_document(saved, content), model, destination.path, team)
            if team.leads and not arguments.dry_run and saved.read_bytes() != content:
                side.save(saved, content)  # only now, so that a failure leaves the earlier weights their mapping
                print(printable(f"Replaced {saved} with the mapping that was used."))
    if verdict and team.leads:
        print(verdict)
    return status


def _name_of(model: object, spec: str) -> str:
    """A stock container's class says nothing about the model, so its file or module names it."""
    if not type(model).__module__.startswith("torch."):
        return type(model).__name__.lower()
    home = spec.rpartition(":")[0] or spec
    return Path(home).stem if home.endswith(".py") else home.rpartition(".")[2]


def _check_changes(arguments: argparse.Namespace, destination: Output, side: InferredMapping) -> None:
    changes = destination.changes(arguments.force or arguments.dry_run)
    changes.written.append(side.place())
    if os.path.lexists(side.usual):
        changes.advice = _taken(side)
    changes.check()


def _taken(side: InferredMapping) -> str:
    return f"{side.usual} exists. Pass --mapping {side.usual} to use it, or --force to infer {side.place()} anew."


def _infer(
    arguments: argparse.Namespace, source: Any, model: Any, destination: Output, side: InferredMapping
) -> tuple[Path, bytes | None, int, str]:
    """The mapping's file; its content, if weights may be written with it; the exit status; and what to say last."""
    from tf2torch.writers.inferred_mapping import sealed

    result = infer(arguments, source, model, None)
    in_doubt = not result.complete or (result.report is not None and _may_be_wrong_weights(result.report))
    if saved := side.holding(result.text):
        content = saved.read_bytes()
    elif os.path.lexists(side.usual) and not (arguments.force or arguments.dry_run):
        raise Tf2TorchError(_taken(side))  # it is not the mapping that has just been verified
    else:
        # If earlier weights stay, so does their mapping.
        saved, content = side.place(not (in_doubt and destination.path.exists())), sealed(result.text.encode())
        if not arguments.dry_run and (in_doubt or not saved.exists()):
            side.save(saved, content)
            result.output = saved
    print(result, end="\n\n")
    if in_doubt:
        return saved, None, 1, f"No weights were written. Once that is settled, migrate with --mapping {saved}."
    if not result:
        return saved, content, 1, "The weights are right, but the torch model needs the changes named above."
    unverified = "UNVERIFIED: no model was run, so check the mapping before you rely on these weights."
    return saved, content, 0, unverified if result.report is None else ""


def _may_be_wrong_weights(report: Any) -> bool:
    causes = {fault.cause for fault in report.mismatches if fault.cause}
    return not report.ok and bool(report.failure or not causes or causes - _MODEL_FAULTS)


def _migrate(arguments: argparse.Namespace, source: Any, mapping: Any, model: Any, output: Any, team: Team) -> None:
    from tf2torch.api.migration import migrate

    names = ("dtype", "ema", *_LAYOUT, "dry_run", "force")
    with progress_bar("Migrating", team.leads) as progress:
        summary = migrate(
            source,
            mapping,
            output,
            model=model,
            optimizer=arguments.optimizer if arguments.optimizer_args is None else arguments.optimizer_args,
            progress=progress,
            group=team,
            **{name: getattr(arguments, name) for name in names},
        )
    if not team.leads:
        return
    if arguments.dry_run:
        print(*summary.plan, "", summary, "Dry run: nothing was written.", sep="\n")
    else:
        print(summary)
