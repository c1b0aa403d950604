"""List the shipped mappings, or those that fit a source.

examples:
  tf2torch mappings
  tf2torch mappings ckpt/
  tf2torch mappings --show centernet.yaml > mine.yaml
  tf2torch mappings --schema > mapping.schema.json
"""

import argparse

from tf2torch.cli import options
from tf2torch.cli.terminal import warn
from tf2torch.common.errors import MappingError
from tf2torch.common.text import count, did_you_mean, printable, some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    options.takes_path(what.add_argument("source", nargs="?", metavar="SOURCE", help="try each mapping on this"))
    what.add_argument("--show", metavar="NAME", help="print a shipped mapping")
    what.add_argument("--schema", action="store_true", help="print the JSON Schema of mapping files")


def run(arguments: argparse.Namespace) -> int:
    import json

    from tf2torch.mapping.grammar import json_schema
    from tf2torch.mapping.loading import load_mapping, shipped_mappings

    shipped = shipped_mappings()
    if arguments.source is not None:
        return _try_all(arguments.source)
    if arguments.schema:
        print(json.dumps(json_schema(), indent=1))
    elif arguments.show:
        name = arguments.show.removesuffix(".yaml") + ".yaml"
        if name not in shipped:
            raise MappingError(f"No shipped mapping is called {name}. {did_you_mean(name, list(shipped))}")
        print(shipped[name].read_text(encoding="utf-8"), end="")
    else:
        width = max(map(len, shipped))
        for name, path in shipped.items():
            print(f"{name:{width}}  {load_mapping(path).description}")
    return 0


def _try_all(source: str) -> int:
    import textwrap

    from tf2torch.mapping.loading import load_mapping, shipped_mappings
    from tf2torch.mapping.planner import make_plan, recognises
    from tf2torch.readers import open_source

    fitting, near = [], []
    with open_source(source) as checkpoint:
        for note in (*checkpoint.notes, *checkpoint.damage):
            warn(note)
        for name, path in shipped_mappings().items():
            document = load_mapping(path)
            if not recognises(document, checkpoint):
                continue
            try:
                plan = make_plan(document, checkpoint)
            except MappingError as error:
                near.append(
                    f"{name} knows this kind of model, but does not fit it:\n{textwrap.indent(str(error), '  ')}"
                )
                continue
            totals = f"{count(len(plan.targets), 'key')}, {count(len(plan.ignored), 'weight')} ignored"
            totals += f" ({some(tensor.path for tensor in plan.ignored)})" if plan.ignored else ""
            target = textwrap.indent(f"Target: {plan.target}", "  ")
            fitting.append(
                f"{name} fits{plan.layout and f' ({plan.layout})'}: {totals}\n  {document.description}\n{target}"
            )
    if fitting:
        print(*map(printable, "\n\n".join(fitting).split("\n")), sep="\n")
        return 0
    advice = (
        "For weights that are left over, write a mapping that has `include: NAME` and adds rules or `ignore`."
        if near
        else "Write one from `tf2torch tree`."
    )
    print("\n\n".join([*near[:2], f"No shipped mapping fits. {advice}"]))
    return 1
