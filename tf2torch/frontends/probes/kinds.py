"""The kinds of probe. Each is a function that offers inputs to the search. A new one goes into `KINDS`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil, prod

import numpy as np

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.common.text import some
from tf2torch.frontends.probes.choices import Site, before_clips, zeros_reach_a_pole
from tf2torch.frontends.probes.domains import Domain, by_channel, has_recurrence, sites_reached
from tf2torch.frontends.probes.scales import channels_of
from tf2torch.frontends.probes.search import Inputs, Search
from tf2torch.graph import op_table

_KEPT_SHARES = (0.25, 0.75, 0.0, 1.0)  # of the steps, row by row. At least one step is kept
_BESIDE = 1e-3  # how near to an edge, relative to its size
_MOST_EDGE_PROBES = 24
_LARGEST_BATCH = 256
_REPEATED_ID_TRIES = 8
_MANY_ROWS = 65
_WIDE = 30
_NUMBERS_OF_MANY_ROWS = 1 << 20  # that the model may compute for them
# Each scale and shift counts in spreads of the input. The mild ones come first, since they saturate less.
_FURTHER = (
    (3, 0),
    (1, 3),
    (1, -3),
    (30, 0),
    (10, 30),
    (10, -30),
    (0.01, 0),
    (300, 0),
    (3000, 0),
    (1000, 3000),
    (1000, -3000),
)


def padded_steps(search: Search) -> None:
    masked = {domain: domain.padding for domain in search.varied if domain.padding is not None}
    if masked:
        search.offer("a padded batch", _padded(search, masked, _at_the_end))
        search.offer("padding at the front", _padded(search, masked, _at_the_front), only_warns=True)
        search.offer("padding in the middle", _padded(search, masked, _in_the_middle), only_warns=True)
        if floats := {domain: padding for domain, padding in masked.items() if domain.kind == "floats"}:
            search.offer("steps that are nearly padding", _nearly_padded(search, floats), only_if_steady=True)
    elif not search.coverage.is_complete and any(site.test in ("equal", "above") for site in search.sites):
        # A mask may be computed from the data, as in sign(max(abs(x))).
        sequences = {d: 0.0 for d in search.varied if d.kind == "floats" and len(d.shape) >= 2}
        search.offer("a batch padded with zeros", _padded(search, sequences, _at_the_end), only_if_new=True)


def _at_the_end(rows: int, steps: int) -> Array:
    """Which steps are kept."""
    lengths = np.maximum(1, np.resize(_KEPT_SHARES, rows) * steps).astype(int)
    kept: Array = np.arange(steps) < lengths[:, None]
    return kept


def _at_the_front(rows: int, steps: int) -> Array:
    return _at_the_end(rows, steps)[:, ::-1]


def _in_the_middle(rows: int, steps: int) -> Array:
    return np.broadcast_to(np.arange(steps) % 3 != 1, (rows, steps))


def _padded(
    search: Search,
    paddings: dict[Domain, float],
    pattern: Callable[[int, int], Array],
    shapes: dict[str, Shape] | None = None,
) -> Inputs:
    inputs = search.draw(shapes)
    for domain, padding in paddings.items():
        values, shape = inputs[domain.name].copy(), inputs[domain.name].shape
        if domain.kind == "mask":
            values[...] = 1
        elif domain.kind == "ids":
            values = domain.without_padding(values)
        elif len(shape) > 2 and shape[-1] > 1:
            values[:, 0, ..., 0] = padding  # a step is padding only if all of it is
        axis = len(shape) - 1 if domain.kind == "mask" and shape[-1] > 1 else 1
        kept = pattern(shape[0], shape[axis]).reshape([size if at in (0, axis) else 1 for at, size in enumerate(shape)])
        inputs[domain.name] = np.where(kept, values, padding).astype(domain.dtype)
    return inputs


def _nearly_padded(search: Search, paddings: dict[Domain, float]) -> Inputs:
    """Real steps that a loose test for padding would drop."""
    inputs = _padded(search, paddings, _at_the_end)
    for domain, padding in paddings.items():
        values = inputs[domain.name]
        beside = padding + _BESIDE * max(abs(padding), 1) * search.rng.normal(size=values.shape)
        inputs[domain.name] = np.where(values == padding, beside, values).astype(domain.dtype)
    return inputs


def integer_ranges(search: Search) -> None:
    if search.values_are_given:
        return
    if tables := [domain for domain in search.varied if domain.kind == "ids"]:
        every = {d: [d.without_padding(np.unique(np.linspace(0, d.rows - 1, 32).round()))] for d in tables}
        _offer_values(search, "ids from the first to the last", every, most_probes=4)
        # Ids cannot be scaled, but a row that repeats one id drives a recurrent layer far out.
        for _ in range(0 if search.is_large else _REPEATED_ID_TRIES):
            if not search.coverage.is_complete:
                inputs = search.draw()
                for domain in tables:
                    ids = inputs[domain.name]
                    inputs[domain.name] = np.where(ids == domain.padding, ids, ids[..., :1])
                search.offer("repeated ids", inputs, only_if_new=True)
    if integers := [domain for domain in search.varied if domain.kind == "integers"]:
        steps = [d.shape[1] for d in search.varied if len(d.shape) >= 2 and d.shape[1] > 1]
        for greatest in (255, 9):
            inputs = search.draw()
            for domain in integers:
                may_be_lengths = bool(steps) and prod(domain.shape[1:]) == 1
                top = min(greatest, *steps) if may_be_lengths else greatest
                values = np.linspace(1, top, prod(domain.shape) + 1)[1:].round()
                inputs[domain.name] = values.reshape(domain.shape).astype(domain.dtype)
            if search.offer("larger integers", inputs):
                break


def tokens(search: Search) -> None:
    """Known, unknown, empty and foreign tokens, in a batch as large as they need."""
    wanted: dict[tuple[str, bool], dict[Domain, list[Array]]] = {}
    for domain in search.varied:
        if domain.tokens and not search.values_are_given:
            for description, items, has_unknown in domain.tokens.cases(search.rng):
                only_warns = has_unknown and not domain.tokens.takes_unknown
                wanted.setdefault((description, only_warns), {})[domain] = [
                    np.array(items, object).astype(domain.dtype)
                ]
    for (description, only_warns), values in wanted.items():
        _offer_values(search, description, values, 2 if search.is_large else 8, only_warns)


def edges(search: Search) -> None:
    """Values at, beside and beyond each limit that an input reaches as it is, or only scaled and shifted."""
    found: dict[Domain, list[Array]] = {}
    for domain in (domain for domain in search.varied if not domain.tokens):
        direct = [site for site in sites_reached(search.graph, domain, search.sites) if domain.kind != "mask"]
        exact = [limit for site in direct for limit in _limits(search, site)]
        if has_recurrence(search.graph) or domain.kind == "ids":
            exact = [limit for limit in exact if limit != domain.padding]  # it would pad the middle of a sequence
        pulled_back: list[list[float]] = [[] for _ in range(channels_of(domain))]
        for site in (site for site in search.sites if site.function is None):
            for line in search.lines.get(before_clips(search.graph, site.data), ()):
                if line.domain is domain:
                    pulled_back[line.channel] += map(line.input_for, _limits(search, site))
        if exact or any(pulled_back):
            found[domain] = [_around(domain, exact, limits) for limits in pulled_back]
    if found:
        _offer_values(search, "values at the limits", found, 2 if search.is_large else _MOST_EDGE_PROBES)


def _limits(search: Search, site: Site) -> list[float]:
    tally = search.coverage.tallies.get(site.key)
    return [limit for limit in tally.limits if abs(limit) < 1e30] if tally else []


def _around(domain: Domain, exact: list[float], approximate: list[float]) -> Array:
    """Rounding decides the side at a limit that lies behind arithmetic, so only exact ones are hit."""
    limits = np.unique([*exact, *approximate])
    if not limits.size:
        return limits
    reach = max(np.ptp(limits) / 2, np.abs(limits).max() / 2) or 1.0
    is_whole = domain.kind != "floats"
    step = 1 if is_whole else _BESIDE * np.maximum(np.abs(limits), reach / 10)
    beyond, between = [limits[0] - reach, limits[-1] + reach], (limits[1:] + limits[:-1]) / 2
    values = np.concatenate([exact, limits - step, limits + step, between, beyond])
    if domain.kind == "ids":
        values = domain.without_padding(values.round().clip(0, domain.rows - 1))
    elif is_whole:
        lowest = np.iinfo(domain.dtype.name).min if limits[0] < 0 else 0
        values = values.round().clip(lowest, np.iinfo(domain.dtype.name).max)
    return np.unique(values)


def _offer_values(
    search: Search, description: str, wanted: dict[Domain, list[Array]], most_probes: int, only_warns: bool = False
) -> None:
    """Put every wanted value into its channel: in a larger batch if need be, or else in several probes.

    An input has one array of values for all its channels, or one for each.
    """

    def rounds(shapes: dict[str, Shape]) -> int:
        return max(ceil(max(map(len, values)) * len(values) / prod(shapes[d.name])) for d, values in wanted.items())

    shapes = {domain.name: domain.shape for domain in search.varied}
    if rounds(shapes) > 1 and (batches := [s[0] for name, s in shapes.items() if search.free_shapes[name][0] is None]):
        larger = _resized(search, min(batches[0] * rounds(shapes), _LARGEST_BATCH), lambda size, *_: size)
        if search.ask([search.draw(larger)]):
            shapes = larger
    orders = {domain: [search.rng.permutation(each) for each in values] for domain, values in wanted.items()}
    for number in range(min(rounds(shapes), most_probes)):
        inputs = search.draw(shapes)
        for domain, channels in orders.items():
            table = inputs[domain.name].reshape(-1, len(channels)).copy()
            places = np.arange(len(table)) + number * len(table)
            for channel, values in enumerate(channels):
                if values.size:
                    table[:, channel] = search.rng.permutation(values[places % values.size])
            inputs[domain.name] = table.reshape(shapes[domain.name])
        search.offer(description, inputs, only_warns=only_warns)


def scales(search: Search) -> None:
    """Wider and narrower values. Those far out are tried only while some choice has gone just one way."""
    floats = _scalable(search)
    if not floats:
        return
    if not search.values_are_given:
        # A port may have a limit that the source lacks, and no coverage of the source would show it.
        for scale in (10,) if search.is_large else (10, 100, 0.1):
            search.offer(_scale_text(scale, 0), _scaled(search, floats, scale, 0), only_if_steady=True)
    for scale, shift in ((30, 0), (300, 0)) if search.is_large else _FURTHER:
        if not search.coverage.is_complete:
            inputs = _scaled(search, floats, scale, shift)
            search.offer(_scale_text(scale, shift), inputs, only_if_new=True, only_if_steady=True)


def zeros(search: Search) -> None:
    """Silence and blank features. A missing epsilon or guard shows on nothing else."""
    floats = _scalable(search)
    if not floats or any(domain.padding is not None for domain in floats):
        return
    tensors = [search.graph.inputs[domain.name] for domain in floats]
    has_pole = not search.values_are_given and zeros_reach_a_pole(search.graph, tensors)
    if has_pole or not (search.coverage.is_complete or search.is_large):
        # Only the last row is cleared where there are several, so that the outputs keep their usual size.
        inputs = search.draw()
        for domain in floats:
            inputs[domain.name] = np.concatenate([inputs[domain.name][:-1], np.zeros_like(inputs[domain.name][-1:])])
        search.offer("a row of zeros", inputs, only_if_new=not has_pole, only_if_steady=True)
    if has_pole and not search.is_large:
        inputs = search.draw()
        for domain in floats:
            # Every third value, so that some zeros meet values that are not.
            is_cleared = np.arange(prod(domain.shape)).reshape(domain.shape) % 3 == floats.index(domain) % 3
            inputs[domain.name] = np.where(is_cleared, 0, inputs[domain.name]).astype(domain.dtype)
        search.offer("scattered zeros", inputs, only_if_steady=True)


def _scalable(search: Search) -> list[Domain]:
    return [domain for domain in search.varied if domain.kind == "floats" and not domain.grid]


def _scale_text(scale: float, shift: float) -> str:
    moved = f", moved {'up' if shift > 0 else 'down'}" if shift else ""
    return f"values scaled by {scale:g}{moved}" if scale != 1 else f"values{moved[1:]}"


def _scaled(
    search: Search, floats: list[Domain], scale: float, shift: float, shapes: dict[str, Shape] | None = None
) -> Inputs:
    inputs = search.draw(shapes)
    for domain in floats:
        values = inputs[domain.name]
        mean, spread = by_channel(domain.mean, values.shape), by_channel(domain.spread, values.shape)
        if search.values_are_given:
            mean, spread = values.mean(), values.std() or np.ones(())
        with np.errstate(over="ignore"):
            scaled = (mean + scale * (values - mean) + shift * spread).astype(domain.dtype)
        inputs[domain.name] = np.where(values == domain.padding, values, scaled)
    return inputs


def sizes(search: Search) -> None:
    """Other sizes on every free axis. A model that rejects one group's first choice may take a later one."""
    free = [shape for shape in search.free_shapes.values() if None in shape]
    if not free:
        return
    first = {domain.name: domain.shape for domain in search.varied}
    for group in _size_groups(search, free):
        for shapes in group:
            text = some(dict.fromkeys(str(shape) for name, shape in shapes.items() if shape != first[name]))
            if shapes != first and search.offer(f"the size {text}", search.draw(shapes)):
                break


def many_rows(search: Search) -> None:
    """Some faults show in few rows, as a missing crop does before a maximum. Rows are cheap in a small model."""
    batches = [domain.shape[0] for domain in search.varied if search.free_shapes[domain.name][0] is None]
    if search.is_large or not batches:
        return
    fitting = _NUMBERS_OF_MANY_ROWS * batches[0] // max(search.numbers, 1)
    for rows in dict.fromkeys((min(max(fitting | 1, 5), _MANY_ROWS), 5)):
        shapes = _resized(search, rows, lambda size, *_: size)
        masked = {domain: domain.padding for domain in search.varied if domain.padding is not None}
        if not search.offer(f"a batch of {rows}", _padded(search, masked, _at_the_end, shapes)):
            continue
        # A limit that no probe has reached may at least be approached. One that was may have had a saturated output.
        if floats := _scalable(search):
            scale = 10 if search.coverage.is_complete else _WIDE
            wide = _scaled(search, floats, scale, 0, shapes)
            search.offer(f"a batch of {rows}, scaled by {scale}", wide, only_if_steady=True)
        if any(node.kind in op_table.EXTREMES for node in search.graph.nodes.values()):
            _short_inputs(search, 3 * rows)
        return


def _short_inputs(search: Search, rows: int) -> None:
    """The maximum over a long axis hides what happens to all the other values."""
    floats = _scalable(search)
    for part in (3, 4):
        short = _resized(search, rows, partial(_shortened, part))
        if short != _resized(search, rows, lambda size, *_: size):
            for scale in (1, 10) if floats else (1,):
                description = f"{rows} inputs of about 1/{part} the length" + f", scaled by {scale}" * (scale > 1)
                search.offer(description, _scaled(search, floats, scale, 0, short), only_if_steady=True)


def _shortened(part: int, size: int, axis: int, _: int) -> int:
    """Each axis is odd for one part, and even for the next."""
    short = max(size // part, 2)
    return min(short + (short + axis + part) % 2, size)


def _size_groups(search: Search, free: list[tuple[int | None, ...]]) -> Iterator[list[dict[str, Shape]]]:
    def grown(batch: int, *by_axis: int, by_input: int = 0) -> dict[str, Shape]:
        return _resized(search, batch, lambda size, axis, at: size + by_axis[axis % len(by_axis)] + by_input * at)

    batch = 1 if search.is_large else 3
    resizable = sum(None in shape[1:] for shape in free)
    if not resizable:
        yield [grown(1, 0)]
        return
    # From any size, each axis gets every remainder by 2, 3 and 4, and both parities after a stride of 2, 3, 4 or 6.
    # Any two axes differ in parity both ways round.
    yield [grown(batch, 5, 2, 7), grown(2, 5, 2, 7), grown(2, 5)]
    yield [grown(1, 2, 7, 5), grown(1, 16, 0), grown(1, 32, 0), grown(2, 2), grown(2, 32)]
    if not search.is_large:
        yield [grown(2, 7, 5, 2, by_input=2), grown(2, 7, 5, 2)] if resizable > 1 else [grown(2, 7, 5, 2)]


def _resized(search: Search, batch: int, resize: Callable[[int, int, int], int]) -> dict[str, Shape]:
    """`resize` takes a size, its place among the input's free axes after the batch, and the input's place."""
    shapes = {}
    for place, domain in enumerate(search.varied):
        free, shape = search.free_shapes[domain.name], list(domain.shape)
        if free[0] is None:
            shape[0] = batch
        for number, axis in enumerate(axis for axis in range(1, len(shape)) if free[axis] is None):
            shape[axis] = resize(shape[axis], number, place)
        shapes[domain.name] = tuple(shape)
    return shapes


# A change of size opens another session, so the kinds that keep the size come first.
KINDS = (padded_steps, integer_ranges, tokens, edges, scales, zeros, sizes, many_rows)
