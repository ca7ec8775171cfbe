"""A pickle reader that imports nothing and calls nothing.

It builds containers and tensor references itself, and records every other call as an `Opaque`. The standard
unpicklers cannot be made safe: a few bytes make them allocate gigabytes, hash for ever or crash.
"""

import codecs
import itertools
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ...errors import FormatError, LimitError, TruncatedError
from ..nodes import Opaque, TensorRef
from ..tree import key_size
from .shortcut import Shortcut
from .storages import TENSOR_BUILDERS, Storages

_U16, _I32, _U32, _DOUBLE = (struct.Struct(code).unpack_from for code in ("<H", "<i", "<I", ">d"))
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_FACTORIES = {"list": list, "dict": dict, "set": set, "int": int, "long": int, "float": float}
BUILTINS = ("builtins", "__builtin__")
MAX_CONTAINERS = 16_000_000
_MOST_COLLISIONS = 32


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_text(data: bytes) -> str:
    """Python 2 strings hold text or raw array data. This reads the first and loses nothing of the second."""
    return data.decode("utf-8", "surrogateescape")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


#: Opcodes that push a value made from counted bytes: the width of the count, and the conversion.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),
    0x8D: (8, _text),
    0x55: (1, _python2_text),
    0x54: (4, _python2_text),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
}
#: Opcodes that push a value made from a line of text.
_LINES: dict[int, Callable[[bytes], Any]] = {
    0x49: lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    0x4C: lambda line: int(line.removesuffix(b"L")),
    0x46: float,
    0x56: lambda line: line.decode("raw-unicode-escape"),
    0x53: lambda line: _python2_text(codecs.escape_decode(line[1:-1])[0]),
}


class Machine:
    """Reads pickles that lie back to back in `data`, from `position` on."""

    def __init__(self, data: bytes, storages: Storages, stored_size: int | None = None) -> None:
        """`stored_size` is what `data` took in its file, if it was deflated. The work is held in proportion to that."""
        self.data, self.position, self._storages = data, 0, storages
        self.made_opaque = False
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._colliding: dict[int, set[Any]] = defaultdict(set)
        paid_for = len(data) if stored_size is None else stored_size
        self._most_opcodes, self._most_costly = (1 << 20) + 50 * paid_for, (1 << 17) + 8 * paid_for
        self._containers_left = min(MAX_CONTAINERS, self._most_costly)
        self.charged, self._allowance = 0, 8 * len(data) + (1 << 20)

    def load(self) -> Any:
        start, known = self.position, dict(self._storages.by_key)
        try:
            try:
                return self._run({}, shortcuts=True)
            except KeyError:
                self.position, self._storages.by_key = start, known
                return self._run({}, shortcuts=False)
        except struct.error, EOFError:
            raise TruncatedError(f"the pickle is cut short after {len(self.data)} bytes") from None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            if self.position >= len(self.data):
                raise TruncatedError(f"the pickle is cut short after {len(self.data)} bytes") from None
            raise FormatError(f"the pickle is not valid near its byte {self.position}: {error}") from None

    def charge(self, count: int) -> None:
        """Account for a copy. A pickle can ask for copies of one large value again and again."""
        self.charged += count
        if self.charged > self._allowance:
            raise LimitError("the pickle expands to many times its own size")

    def _evaluate(self, opcodes: bytes) -> Any:
        """What a few opcodes give with this memo. `None` if they are wrong, which the main loop will then say."""
        try:
            return Machine(opcodes, Storages())._run(self._memo, shortcuts=False)
        except FormatError, LookupError, TypeError, ValueError, AttributeError, struct.error:
            return None

    def _run(self, memo: dict[int, Any], *, shortcuts: bool) -> Any:
        self._stack, self._marks, self._memo = [], [], memo
        shortcut = Shortcut(self._storages, memo, self._evaluate)
        # The opcodes of a tensor come first, by frequency and inline: this loop is most of a small-tensor load.
        data, at, stack, marks = self.data, self.position, self._stack, self._marks
        push, pop, rare_left = stack.append, stack.pop, self._most_costly
        try:
            for _ in itertools.repeat(None, self._most_opcodes):
                at += 1
                code = data[at - 1]
                if code == 0x72:  # LONG_BINPUT
                    memo[_U32(data, at)[0]] = stack[-1]
                    at += 4
                elif code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                    if shortcuts and (found := shortcut.tensor_at(data, at - 1)):
                        value, at = found
                    elif code == 0x68:
                        value, at = memo[data[at]], at + 1
                    else:
                        value, at = memo[_U32(data, at)[0]], at + 4
                    push(value)
                elif code == 0x94:  # MEMOIZE, of protocol 4, which the shortcut does not know
                    memo[len(memo)], shortcuts = stack[-1], False
                elif code == 0x4B:  # BININT1
                    at += 1
                    push(data[at - 1])
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code == 0x58:  # BINUNICODE
                    start = at + 4
                    at = start + _U32(data, at)[0]
                    push(data[start:at].decode("utf-8", "surrogatepass"))
                elif code == 0x74:  # TUPLE
                    start = marks.pop()
                    stack[start:] = (tuple(stack[start:]),)
                elif code == 0x52:  # REDUCE
                    arguments = pop()
                    stack[-1] = self.call(stack[-1], arguments)
                elif code == 0x4D:  # BININT2
                    push(_U16(data, at)[0])
                    at += 2
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x86:  # TUPLE2
                    second = pop()
                    stack[-1] = (stack[-1], second)
                elif code == 0x51:  # BINPERSID
                    stack[-1] = self._storages.resolve(stack[-1])
                elif code == 0x89:  # NEWFALSE
                    push(False)
                elif code == 0x29:  # EMPTY_TUPLE
                    push(())
                elif code == 0x4A:  # BININT
                    push(_I32(data, at)[0])
                    at += 4
                elif code == 0x71:  # BINPUT
                    at += 1
                    memo[data[at - 1]] = stack[-1]
                elif code == 0x47:  # BINFLOAT
                    push(_DOUBLE(data, at)[0])
                    at += 8
                # These make the plain objects that fill the metadata of a distributed checkpoint.
                elif code == 0x81:  # NEWOBJ
                    arguments = pop()
                    stack[-1] = self._record(stack[-1], arguments, new=True)
                elif code == 0x7D:  # EMPTY_DICT
                    push(self._counted({}))
                elif code == 0x75:  # SETITEMS
                    items = self._pop_to_mark()
                    self._set_items(stack[-1], items)
                elif code == 0x62:  # BUILD
                    state = pop()
                    self._build(stack[-1], state)
                elif code == 0x2E:  # STOP
                    return pop()
                elif code == 0x4E or code == 0x88:  # NONE, NEWTRUE
                    push(None if code == 0x4E else True)
                elif rare_left := rare_left - 1:
                    self.position = at
                    self._step(code)
                    at = self.position
                else:
                    break
            raise LimitError("the pickle inflates to far more values than its size can hold")
        finally:
            self.position = at

    def _step(self, code: int) -> None:
        stack = self._stack
        if code in _COUNTED:
            width, convert = _COUNTED[code]
            return stack.append(convert(self._take(int.from_bytes(self._take(width), "little"))))
        if code in _LINES:
            return stack.append(_LINES[code](self._line()))
        match chr(code):
            case "\x87":
                stack.append(self._pop(3))
            case "]" | "\x8f":
                stack.append(self._counted([] if code == 0x5D else set()))
            case "l":
                stack.append(self._counted(self._pop_to_mark()))
            case "d":
                stack.append(self._set_items(self._counted({}), self._pop_to_mark()))
            case "\x91":
                stack.append(frozenset(map(self._key, self._pop_to_mark())))
            case "s":
                items = self._pop(2)
                self._set_items(stack[-1], items)
            case "a" | "e":
                items = self._pop(1) if code == 0x61 else self._pop_to_mark()
                _append(stack[-1], items)
            case "\x90":
                items = self._pop_to_mark()
                set.update(stack[-1], map(self._key, items))
            case "c":
                stack.append(Opaque(_text(self._line()), _text(self._line())))
            case "\x93":
                module, name = self._pop(2)
                stack.append(Opaque(str.__str__(module), str.__str__(name)))
            case "\x92":
                function, arguments, keywords = self._pop(3)
                stack.append(self._record(function, arguments, new=True))
                stack[-1].kwargs = dict.copy(keywords) or None
            case "o" | "i":  # Python 2's classic classes
                named = [Opaque(_text(self._line()), _text(self._line()))] if code == 0x69 else []
                function, *rest = named + self._pop_to_mark()
                stack.append(self._record(function, tuple(rest), new=not rest))
            case "p":
                self._memo[int(self._line()[:10])] = stack[-1]
            case "g":
                stack.append(self._memo[int(self._line()[:10])])
            case "0":
                self._marks.pop() if self._marks and self._marks[-1] == len(stack) else stack.pop()
            case "1":
                self._pop_to_mark()
            case "2":
                stack.append(stack[-1])
            case "\x80" | "\x95":  # PROTO, FRAME
                self._take(1 if code == 0x80 else 8)
            case _:
                raise ValueError(f"opcode {code:#04x} has no place in a checkpoint")

    def call(self, function: Any, arguments: Any) -> Any:
        if type(function) is Opaque and function.args is None and type(arguments) is tuple:
            module, name = function.module, function.name
            if module == "torch._utils" and name in TENSOR_BUILDERS:
                return TENSOR_BUILDERS[name](*arguments)
            if name == "getattr" and module in BUILTINS and tuple(map(type, arguments)) == (Opaque, str):
                outer, inner = arguments  # how protocol 2 names a nested class
                if outer.args is None and len(outer.name) + len(inner) < 1000:
                    return Opaque(outer.module, f"{outer.name}.{inner}")
            if module == "collections" or module in BUILTINS:
                container = self._container(name, arguments)
                if container is not None:
                    return self._counted(container)
        return self._record(function, arguments, new=False)

    def _container(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """Containers must exist before they are filled, so unlike other known types they are made here."""
        if name == "OrderedDict" and not arguments:
            return OrderedDict()
        content = arguments[0] if arguments else ()
        if name == "defaultdict":
            known = type(content) is Opaque and content.module in BUILTINS and content.args is None
            if not content or (known and content.name in _FACTORIES):
                return defaultdict(_FACTORIES[content.name] if content else None)
        elif type(content) in (list, tuple, dict):
            self.charge(len(content))
            if name in ("set", "frozenset"):
                return (set if name == "set" else frozenset)(map(self._key, content))
            if name == "deque":
                return deque(content, *arguments[1:])
            if name in ("OrderedDict", "Counter"):
                pairs = content.items() if type(content) is dict else content
                flat = [part for key, value in pairs for part in (key, value)]
                return self._set_items(OrderedDict() if name == "OrderedDict" else Counter(), flat)
        return None

    def _record(self, function: Any, arguments: Any, new: bool) -> Opaque:
        if type(function) is not Opaque or type(arguments) is not tuple:
            raise ValueError(f"it calls a {type(function).__name__} with a {type(arguments).__name__}")
        self.made_opaque = True
        maker = None if function.args is None else function
        result: Opaque = self._counted(Opaque(function.module, function.name, arguments, new=new, maker=maker))
        return result

    def _set_items(self, target: Any, items: Any) -> Any:
        pairs = zip(items[::2], items[1::2], strict=True)
        if type(target) in _MAPPINGS:
            for key, value in pairs:
                target[key if type(key) is str else self._key(key)] = value
        else:
            _instance(target, "sets an item").entries += [(self._key(key), value) for key, value in pairs]
        return target

    def _build(self, target: Any, state: Any) -> None:
        if type(target) is OrderedDict and type(state) is dict:
            self.charge(len(state))
            if not all(type(name) is str and not hasattr(OrderedDict, name) for name in state):
                raise ValueError("it replaces a method of an OrderedDict")
            vars(target).update(state)
        else:
            _instance(target, "sets attributes").state = state

    def _counted(self, container: Any) -> Any:
        self._containers_left -= 1
        if self._containers_left < 0:
            most = min(MAX_CONTAINERS, self._most_costly)
            raise LimitError(f"the pickle holds more than {most} containers and objects, the limit for its size")
        return container

    def _key(self, key: Any) -> Any:
        """One large key used again and again, or many with one hash, would take quadratic time."""
        kind = type(key)
        if kind is tuple or kind is frozenset or (kind is int and key.bit_length() > 60):
            self.charge(key_size(key) >> 2)
            (same_hash := self._colliding[hash(key)]).add(key)
            if len(same_hash) > _MOST_COLLISIONS:
                raise LimitError(f"over {_MOST_COLLISIONS} dict keys or set members have one hash")
        return key

    def _take(self, count: int) -> bytes:
        if self.position + count > len(self.data):
            raise EOFError
        self.position += count
        return self.data[self.position - count : self.position]

    def _line(self) -> bytes:
        end = self.data.find(b"\n", self.position)
        if end < 0:
            raise EOFError
        return self._take(end + 1 - self.position)[:-1]

    def _pop(self, count: int) -> Any:
        return tuple([self._stack.pop() for _ in range(count)][::-1])

    def _pop_to_mark(self) -> Any:
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items


def _instance(target: Any, action: str) -> Opaque:
    if type(target) is not Opaque or target.args is None:
        kind = "tensor" if type(target) is TensorRef else "class" if type(target) is Opaque else type(target).__name__
        raise ValueError(f"it {action} on a {kind}")
    return target


def _append(target: Any, items: Any) -> None:
    (target if type(target) in (list, deque) else _instance(target, "appends").items).extend(items)
