"""Read a pickle without running it. Classes and calls stay as descriptions: nothing is imported or called."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import IO, Any

from tf2torch.readers.pickles.faults import Malformed, Unsupported
from tf2torch.readers.pickles.opcodes import STRINGS, Opcodes

_LITERALS = STRINGS | {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"}
_RECONSTRUCTORS = ("copy_reg._reconstructor", "copyreg._reconstructor")
_DICTS = ("collections.OrderedDict", "collections.defaultdict")


@dataclass(frozen=True)
class Name:
    text: str  # module.attribute


@dataclass(eq=False)
class Call:
    """An object that the pickle would build, with whatever it would then put into it."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Persistent:
    identity: Any


@dataclass(eq=False)
class Key:
    """A dict's key that is neither text nor a small number. Hashing what the file built could take for ever."""

    value: Any
    place: int

    def __str__(self) -> str:
        return f"item_{self.place}"


def load(file: IO[bytes], end: int, references: list[Any] | None = None) -> tuple[Any, int]:
    """The next pickle of a file, which ends by the offset `end`, and its number of steps.

    Every reference to a storage is also added to `references`.
    """
    machine, steps = _Machine([] if references is None else references), 0
    try:
        for code, argument in Opcodes(file, end):
            machine.step(code, argument)
            steps += 1
        return machine.stack.pop(), steps
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise Malformed(f"its pickle cannot be decoded ({str(error)[:80]})") from None


class _Machine:
    def __init__(self, references: list[Any]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, code: str, argument: Any) -> None:
        stack = self.stack
        if code in _LITERALS:
            stack.append(argument)
            return
        match code:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self._to_mark()))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(0 if code == "EMPTY_TUPLE" else int(code[-1]))))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(code == "NEWTRUE")
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST":
                stack.append(self._to_mark() if code == "LIST" else [])
            case "EMPTY_DICT" | "DICT":
                stack.append(_set_items({}, self._to_mark() if code == "DICT" else []))
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if code == "SETITEM" else self._to_mark()
                _set_items(stack[-1].items if isinstance(stack[-1], Call) else stack[-1], items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if code == "APPEND" else self._to_mark()
                if isinstance(stack[-1], Call):
                    stack[-1].items.update(enumerate(items, len(stack[-1].items)))
                else:
                    list.extend(stack[-1], items)
            case "GLOBAL":
                stack.append(Name(argument))
            case "INST":
                stack.append(_call(Name(argument), tuple(self._to_mark())))
            case "OBJ":
                kind, *arguments = self._to_mark()
                stack.append(_call(kind, tuple(arguments)))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(self._pop(2))[:1000]))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(_call(*self._pop(3 if code == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "BINPERSID" | "PERSID":
                stack.append(Persistent(stack.pop() if code == "BINPERSID" else argument))
                self._references.append(stack[-1])
            case "POP" | "POP_MARK":
                is_mark = code == "POP_MARK" or self._marks[-1:] == [len(stack)]
                self._to_mark() if is_mark else self._pop(1)
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "NEXT_BUFFER":
                raise Unsupported("its arrays were kept outside the pickle. Save it again without `buffer_callback`")
            case _:
                raise ValueError(f"weights do not use {code}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _set_items(target: Any, items: list[Any]) -> Any:
    for key, value in zip(items[::2], items[1::2], strict=True):
        simple = isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 60)
        dict.__setitem__(target, key if simple else Key(key, len(target)), value)
    return target


def _call(function: Any, arguments: Any) -> Any:
    name = function.text if isinstance(function, Name) else "an unnamed function"
    if not isinstance(arguments, tuple):
        raise TypeError("a call's arguments are not a tuple")
    if name.endswith("joblib.numpy_pickle.NumpyArrayWrapper"):  # raw values follow, in the midst of the opcodes
        raise Unsupported("joblib wrote it. Load it with joblib if you trust it, and save the arrays with `np.savez`")
    if name in _RECONSTRUCTORS and len(arguments) == 3 and isinstance(arguments[0], Name):
        # This is how protocols 0 and 1 build an object. The last argument is the content of a dict or a list.
        kind, _, content = arguments
        return Call(kind.text, content if isinstance(content, tuple) else (), items=_as_items(content))
    if isinstance(function, Call) and function.name == "functools.partial":  # its state has the real arguments
        return Call(function.name, arguments, function.state)
    if name in _DICTS:
        # Python 2 passes the pairs as an argument. They are taken, so that they cannot be used twice.
        pairs = arguments[0] if arguments and isinstance(arguments[0], list) else []
        built = _set_items({}, [item for key, value in pairs for item in (key, value)])
        pairs.clear()
        return built
    return Call(name, arguments)


def _as_items(content: Any) -> dict[Any, Any]:
    if not isinstance(content, list):
        return content if isinstance(content, dict) else {}
    items = dict(enumerate(content))
    content.clear()  # so that it cannot be copied again and again
    return items
