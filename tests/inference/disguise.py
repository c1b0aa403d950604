"""Take from a torch model every clue but its dataflow, its layers' types and its shapes."""

import random

import torch
from torch import nn

_LISTS = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_REGISTRIES = ("_modules", "_parameters", "_buffers")


class _Renamed(dict):
    """Lists the new names only, but answers to the old ones too, which `forward` still uses."""

    def __init__(self, entries, new_names):
        super().__init__(entries)
        self.new_names = new_names

    def __contains__(self, name):
        return super().__contains__(name) or name in self.new_names

    def __missing__(self, name):
        return self[self.new_names[name]]


def disguise(model, seed):
    """Renames, reorders and initialises `model` in place. Returns the new name of each state-dict key and module.

    An attribute gets the same word in every instance of its class, as if the class had been written that way.
    Numbered lists keep their numbers, and the layers of torch and tf2torch keep their insides.
    """
    before, words = _names(model), {}
    for module in list(_own_modules(model)):
        for registry in _REGISTRIES:
            entries = getattr(module, registry)
            new_names = {name: _word(words, seed, module, name) for name in entries if not name.isdigit()}
            renamed = [(new_names.get(name, name), value) for name, value in entries.items()]
            if not isinstance(module, _LISTS):  # a Sequential runs in its order
                renamed.sort(key=lambda entry: entry[0][::-1])
            vars(module)[registry] = _Renamed(renamed, new_names)
        hidden = module._non_persistent_buffers_set
        module._non_persistent_buffers_set = {module._buffers.new_names.get(name, name) for name in hidden}
    _initialise(model, seed)
    after = {place: name for name, place in _names(model).items()}
    return {name: after[place] for name, place in before.items()}


def _names(model):
    """Each name, with the objects along its path, which no renaming changes."""
    places = {"": ()}
    for name, thing in (*model.named_modules(remove_duplicate=False), *model.state_dict(keep_vars=True).items()):
        if name:
            places[name] = (*places[name.rpartition(".")[0]], id(thing))
    assert len(set(places.values())) == len(places), "A module holds one object under two names."
    return places


def _own_modules(model):
    stock = {id(inner) for module in model.modules() if _is_stock_layer(module) for inner in module.modules()}
    return (module for module in model.modules() if id(module) not in stock)


def _is_stock_layer(module):
    kinds = (kind for kind in type(module).__mro__ if kind not in (nn.Module, nn.ModuleDict, *_LISTS))
    return any(kind.__module__.startswith(("torch.nn.", "tf2torch.nn.")) for kind in kinds)


def _word(words, seed, module, attribute):
    owner = f"{type(module).__qualname__}.{attribute}"
    rng = random.Random(f"{seed} {owner}")
    while True:
        word = "".join(rng.choice("bdfgjklmnprstvz") + rng.choice("aeiou") for _ in range(3))
        if words.setdefault(word, owner) == owner and not hasattr(type(module), word):
            return word


def _initialise(model, seed):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.normal_(0, 0.02)
        for module in model.modules():
            for reset in ("reset_parameters", "_reset_parameters"):
                getattr(module, reset, lambda: None)()
