"""Parse the TTIR and TTGIR that Triton prints. Its Python bindings expose too few attributes to be used instead."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .source import Frame, Stack

Value = int  # each SSA value of a function has a number of its own

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_NAME = r"%[\w.$-]+"
_USE = re.compile(rf"({_NAME})(?:#(\d+))?")
_HEAD = re.compile(rf'(?:((?:{_NAME}(?::\d+)?(?:, )?)+) = )?"?([\w.]+)"?')
_TYPE = re.compile(r"tensor<|![\w.]+<?|\b(?:[su]?i\d+|b?f\d+\w*|index)\b")


@dataclass(frozen=True)
class Type:
    """A scalar, or a tensor, buffer or descriptor of scalars."""

    element: str  # "f32", "i1", "ptr<bf16>"
    shape: tuple[int, ...] | None = None  # None for a scalar
    layout: str = ""

    @property
    def pointee(self) -> str:
        return self.element.removeprefix("ptr<").removesuffix(">")


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Region:
    header: str
    blocks: list[Block]

    @property
    def entry(self) -> Block:
        return self.blocks[0]

    def walk(self) -> Iterator["Op"]:
        for block in self.blocks:
            for op in block.ops:
                yield op
                for region in op.regions:
                    yield from region.walk()


@dataclass(eq=False)
class Op:
    name: str
    text: str  # all that is printed between the name and the types
    operands: list[Value]
    results: list[Value]
    types: list[Type]  # as printed: usually those of the operands, then those of the results
    stack: Stack
    regions: list[Region]
    result_name: str  # Triton names a value after the variable it was assigned to

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = (?:"([^"]*)"|array<\w+:? ?([^>]*)>|([\w.+-]+))', self.text)
        return found[found.lastindex or 0] if found else default

    @property
    def keyword(self) -> str:
        """The word that follows the name: a predicate, an axis, a count."""
        return re.split(r"[ ,]", self.text, maxsplit=1)[0]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Type
    divisibility: int  # what the compiler was told of the value or address


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Parameter]
    body: Region
    value_count: int
    stack: Stack
    warps: int  # that it is launched with


def parse(text: str) -> Function:
    """The module's public function."""
    return _Parser(text).parse()


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def _blank_strings(text: str) -> str:
    """Keeps every position, but hides what inline assembly and file names contain."""
    return _STRING.sub(lambda string: '"' + "_" * (len(string[0]) - 2) + '"', text)


def _unescape(text: str) -> str:
    raw = re.sub(rb"\\([0-9A-F]{2}|\\)", lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())
    return raw.decode(errors="replace")


def _closing(text: str, start: int, brackets: str) -> int:
    """The position just past the bracket that closes the first one at or after `start`."""
    depth = 0
    for bracket in re.compile(f"[{re.escape(brackets)}]").finditer(text, start):
        depth += 1 if bracket[0] == brackets[0] else -1
        if depth == 0:
            return bracket.end()
    raise ValueError(f"unbalanced {brackets} in the IR: {text}")


def _split_locations(line: str) -> tuple[str, str]:
    """The line without any `loc(...)`, and the contents of the one that ends it."""
    blanked, kept, position, last = _blank_strings(line), "", 0, ""
    while (start := blanked.find(" loc(", position)) >= 0:
        kept += line[position:start]
        position = _closing(blanked, start, "()")
        last = line[start + 5 : position - 1] if position == len(line) else ""
    return kept + line[position:], last


def _split_signature(text: str) -> tuple[str, str]:
    """An op's types start at the first colon or arrow outside brackets."""
    depth = 0
    for token in re.finditer(r"[({\[]|[)}\]]|(?:^| )(?::|->) ", _blank_strings(text)):
        if token[0].endswith(" "):
            if depth == 0:
                return text[: token.start()], text[token.end() :]
        else:
            depth += 1 if token[0] in "({[" else -1
    return text, ""


def _start_stacks_at(fork: Op) -> None:
    """Triton records a role as called from nowhere, or from the `def` line of the function that forks it."""
    for op in (op for region in fork.regions for op in region.walk()):
        own = [frame for frame in op.stack if frame not in fork.stack]
        op.stack = (*fork.stack, *(own[1:] if own and own[0].code.startswith("def ") else own))


class _Parser:
    def __init__(self, text: str) -> None:
        self.lines = [line.strip() for line in text.splitlines()]
        self.aliases = dict(line.split(" = ", 1) for line in self.lines if line.startswith("#"))
        self.position = 0
        self.scopes: list[dict[str, list[Value]]] = []
        self.value_count = 0
        self.stacks: dict[str, Stack] = {}

    def parse(self) -> Function:
        self.position = next(i for i, line in enumerate(self.lines) if line.startswith("tt.func public"))
        header, _ = self.next_line()
        parameters = []
        for name, declared in re.findall(rf"({_NAME}): ([^%]*)", header):
            divisibility = re.search(r"tt\.divisibility = (\d+)", declared)
            parameters.append(Parameter(name[1:], self.types(declared)[0], int(divisibility[1]) if divisibility else 1))
        body = self.region(header, [f"%{parameter.name}" for parameter in parameters])
        name = header.partition("@")[2].partition("(")[0]
        stated = re.search(r'"ttg.num-warps" = (\d+)', " ".join(self.lines[: self.position]))
        warps = int(stated[1]) if stated else 0  # Triton's first IR has no warps yet
        return Function(name, parameters, body, self.value_count, self.stack(self.next_line()[1]), warps)

    def next_line(self) -> tuple[str, str]:
        self.position += 1
        return _split_locations(self.lines[self.position - 1])

    def define(self, name: str, count: int = 1) -> list[Value]:
        self.scopes[-1][name] = list(range(self.value_count, self.value_count + count))
        self.value_count += count
        return self.scopes[-1][name]

    def look_up(self, name: str, index: str) -> Value:
        return next(scope[name] for scope in reversed(self.scopes) if name in scope)[int(index or 0)]

    def region(self, header: str, argument_names: list[str]) -> Region:
        """Reads up to the closing brace, and leaves that line unread."""
        self.scopes.append({})
        blocks = [Block(arguments=[self.define(name)[0] for name in argument_names])]
        while not self.lines[self.position].startswith("}"):
            line, location = self.next_line()
            if label := re.match(r"\^\w+", line):
                if not blocks[-1].ops:
                    blocks.pop()
                blocks.append(Block(label[0], [self.define(name)[0] for name in re.findall(_NAME, line)]))
            elif line:
                blocks[-1].ops.append(self.op(line, location))
        self.scopes.pop()
        return Region(header, blocks)

    def op(self, line: str, location: str) -> Op:
        head = _HEAD.match(line)
        if head is None:
            raise ValueError(f"cannot read this line of IR: {line}")
        rest = line[head.end() :].strip()
        text, signature = _split_signature(re.sub(r" ?\(?\{$", "", rest))
        blanked = _blank_strings(text)
        bound_names = re.findall(rf"({_NAME}) = ", blanked)  # the variables of a loop
        operands = [self.look_up(*use) for use in _USE.findall(re.sub(rf"{_NAME} = ", "", blanked))]

        regions = []
        if head[2] == "ttg.warp_specialize":  # each of its regions opens on a line of its own
            while self.lines[self.position].startswith(("default {", "partition")):
                header, _ = self.next_line()
                regions.append(self.region(header, re.findall(_NAME, header)))
                _, location = self.next_line()
        while rest.endswith("{"):
            regions.append(self.region(rest, [] if regions else bound_names))
            rest, location = self.next_line()
            signature = signature or rest.partition(" : ")[2]

        results = []
        for name, count in re.findall(rf"({_NAME})(?::(\d+))?", head[1] or ""):
            results += self.define(name, int(count or 1))
        result_name = re.sub(r"^%|_\d+$", "", head[1] or "")
        op = Op(head[2], text, operands, results, self.types(signature), self.stack(location), regions, result_name)
        if op.name == "ttg.warp_specialize":
            _start_stacks_at(op)
        return op

    def types(self, text: str) -> list[Type]:
        types, position = [], 0
        while found := _TYPE.search(text, position):
            position = _closing(text, found.start(), "<>") if found[0].endswith("<") else found.end()
            types.append(self.type(text[found.start() : position]))
        return types

    def type(self, text: str) -> Type:
        shaped = re.match(r"(?:!tt\.tensordesc<|!ttg\.memdesc<|tensor<)+((?:\d+x)*)(.*)", text)
        rest = shaped[2] if shaped else text
        scalar = re.match(r"(!tt\.ptr<)?(?:[su](?=i\d))?([\w!.]+)", rest)  # signedness belongs to ops, not to values
        assert scalar is not None
        element = f"ptr<{scalar[2]}>" if scalar[1] else scalar[2]
        if shaped is None:
            return Type(element)
        layout = re.search(r"#\w+", rest)
        return Type(element, integers(shaped[1]), self.aliases.get(layout[0], "") if layout else "")

    def stack(self, location: str) -> Stack:
        if location not in self.stacks:
            self.stacks[location] = self.resolve(location)
        return self.stacks[location]

    def resolve(self, location: str) -> Stack:
        blanked = _blank_strings(location)
        if location in self.aliases:
            return self.stack(self.aliases[location][4:-1])
        if position := re.match(r'"([^"]*)":(\d+)', location):
            return (Frame(_unescape(position[1]), int(position[2])),)
        if named := re.fullmatch(r'"[^"]*"\((.*)\)', location):
            return self.stack(named[1])
        if location.startswith("callsite("):
            for at in re.finditer(" at ", blanked):
                if blanked.count("(", 0, at.start()) == blanked.count(")", 0, at.start()) + 1:
                    return self.stack(location[at.end() : -1]) + self.stack(location[len("callsite(") : at.start()])
        if fused := re.match(r"fused.*?\[(#\w+)", location):
            return self.stack(fused[1])
        return ()
