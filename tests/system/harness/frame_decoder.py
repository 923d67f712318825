"""An independent decoder that lists the rounds whose slices an outbox frame contains.

It implements the format of crates/protocol/src/packing/mod.rs and shares no code with it.
"""

from typing import NamedTuple


class FrameSlice(NamedTuple):
    first_round: int
    # The rounds of the frame that the slice stands for. A measured slice has only `first_round`.
    rounds: range
    is_held: bool


class BitReader:
    def __init__(self, data: bytes) -> None:
        self.bits, self.position = "".join(f"{byte:08b}" for byte in data), 0

    def read_bits(self, bit_count: int = 1) -> int:
        self.position += bit_count
        return int(self.bits[self.position - bit_count : self.position], 2)

    def read_varint(self, group_bits: int = 4) -> int:
        """Reads groups, least significant first, that each start with a continuation bit."""
        has_more, low = self.read_bits(), self.read_bits(group_bits - 1)
        high = self.read_varint(group_bits) if has_more else 0
        return low | high << (group_bits - 1)


def decode_slices(body: bytes) -> list[FrameSlice]:
    reader = BitReader(body)
    _protocol_version = reader.read_bits(8)
    if _has_model_version := reader.read_bits(8):
        reader.read_varint(8)
    last_round, _byte_count = reader.read_varint(8), reader.read_varint(8)
    holds_slices, _other_flags = reader.read_bits(), reader.read_bits(2)
    report_start = last_round + 1 - skip_verdicts(reader)
    if not (slice_count := reader.read_varint()):
        return []
    _feature_count, _is_quantised, slices = reader.read_varint(), reader.read_bits(), []
    start, end = last_round, last_round + 1
    for _ in range(slice_count):
        start -= reader.read_varint()
        rounds = range(max(start, report_start), end) if holds_slices else range(start, start + 1)
        slices.append(FrameSlice(start, rounds, bool(holds_slices)))
        end = start
    return slices


def skip_verdicts(reader: BitReader) -> int:
    """Returns the number of rounds in the report."""
    round_count, digit_count = reader.read_varint(), reader.read_varint()
    digit_widths = [reader.read_bits(3) + 1 for _ in range(digit_count)]
    for _ in range(round_count if digit_count else 0):
        if reader.read_bits() and reader.read_bits():
            for width in digit_widths:
                if reader.read_bits():
                    reader.read_bits(width)
    return round_count
