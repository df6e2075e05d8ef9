"""Disassembles a compiled kernel's SASS, and reports its registers, spills, load widths and loops."""

import hashlib
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

# A line of cuobjdump's listing: the address, an optional predicate, the opcode and the operands.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_ENCODING = re.compile(r"/\* (0x[0-9a-f]{16}) \*/")
_MMA_OPCODES = ("HMMA", "HGMMA", "QMMA", "QGMMA", "UTCHMMA", "UTCQMMA")
_GLOBAL_LOAD_OPCODES = ("LDG", "UTMALDG")
_BYTES_BY_SUFFIX = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
# Shorter loops only spin on a barrier.
_MIN_LOOP_INSTRUCTIONS = 24


class _Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def _get_access_bytes(opcode: str) -> int:
    """Return the bytes that one thread accesses. TMA copies whole tiles, and counts as its 16-byte alignment."""
    name, *suffixes = opcode.split(".")
    if name.startswith("UTMA"):
        return 16
    return next((_BYTES_BY_SUFFIX[suffix] for suffix in suffixes if suffix in _BYTES_BY_SUFFIX), 4)


@dataclass(frozen=True)
class InstructionSequence:
    """Consecutive SASS instructions."""

    instructions: tuple[str, ...]  # Each is an opcode followed by its operands.

    @property
    def opcodes(self) -> list[str]:
        return [instruction.partition(" ")[0] for instruction in self.instructions]

    def __len__(self) -> int:
        return len(self.instructions)

    def count(self, *prefixes: str) -> int:
        """Count the instructions whose opcode starts with one of `prefixes`."""
        return sum(opcode.startswith(prefixes) for opcode in self.opcodes)

    @property
    def load_widths(self) -> Counter[int]:
        """The number of global memory loads of each width in bytes."""
        loads = (opcode for opcode in self.opcodes if opcode.startswith(_GLOBAL_LOAD_OPCODES) and opcode != "LDGDEPBAR")
        return Counter(map(_get_access_bytes, loads))

    @property
    def matrix_instructions(self) -> int:
        """The number of tensor core (MMA) instructions."""
        return self.count(*_MMA_OPCODES)

    @property
    def local_accesses(self) -> int:
        """The number of local memory loads and stores, which are register spills."""
        return self.count("LDL", "STL")


@dataclass(frozen=True)
class Loop(InstructionSequence):
    is_main: bool  # Whether it is an innermost loop among those with MMA instructions.


@dataclass(frozen=True)
class MachineCode(InstructionSequence):
    name: str
    fingerprint: str  # A hash of the encoded instructions. Moves and renames in the source do not change it.
    registers: int
    spill_bytes: int
    shared_bytes: int
    loops: tuple[Loop, ...]

    @property
    def main_loops(self) -> list[Loop]:
        """The main loops in address order. An fp32 kernel without TF32 has no MMA instructions, and so no main loop."""
        return [loop for loop in self.loops if loop.is_main]


def _format_instructions(instructions: list[_Instruction]) -> tuple[str, ...]:
    return tuple(instruction.opcode + instruction.operands for instruction in instructions)


def _find_loop_spans(instructions: list[_Instruction]) -> list[tuple[int, int]]:
    """Return each loop's first and last address: the target of a backward branch, and the last branch to it."""
    last_exit = max(address for address, opcode, _ in instructions if opcode == "EXIT")
    end_by_start = {}
    for address, opcode, operands in instructions:
        target = re.search(r"0x([0-9a-f]+)", operands) if opcode.startswith("BRA") else None
        if target and int(target[1], 16) < address <= last_exit:
            end_by_start[int(target[1], 16)] = address
    return sorted(end_by_start.items())


def _find_loops(instructions: list[_Instruction]) -> tuple[Loop, ...]:
    bodies = {}
    for start, end in _find_loop_spans(instructions):
        in_span = [instruction for instruction in instructions if start <= instruction.address <= end]
        bodies[start, end] = InstructionSequence(_format_instructions(in_span))
    mma_spans = [span for span, body in bodies.items() if body.matrix_instructions]
    main_spans = [
        (start, end)
        for start, end in mma_spans
        if not any(start < inner_start <= inner_end <= end for inner_start, inner_end in mma_spans)
    ]
    return tuple(
        Loop(body.instructions, is_main=span in main_spans)
        for span, body in bodies.items()
        if len(body) >= _MIN_LOOP_INSTRUCTIONS
    )


def disassemble_kernel(kernel: "CompiledKernel") -> MachineCode:
    """Disassemble a kernel that Triton has compiled, such as the `compiled` field of a recorded launch."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    resource_usage = dict(re.findall(r"(REG|STACK):(\d+)", listing))
    instructions = [
        _Instruction(int(address, 16), opcode, operands) for address, opcode, operands in _INSTRUCTION.findall(listing)
    ]
    encoding = "".join(_ENCODING.findall(listing))
    return MachineCode(
        instructions=_format_instructions(instructions),
        name=kernel.metadata.name,
        fingerprint=hashlib.sha256(encoding.encode()).hexdigest()[:12],
        registers=int(resource_usage["REG"]),
        spill_bytes=int(resource_usage["STACK"]),
        shared_bytes=kernel.metadata.shared,
        loops=_find_loops(instructions),
    )
