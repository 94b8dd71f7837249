"""The numbers that Python and the native library exchange. The build writes them into codes.h.

Exported PyTorch programs hold these numbers, so none may ever change its meaning. A new option or
mask takes a new number. Any other change needs a new `Format.VERSION`, and a step in upgrade.py.
"""


class Format:
    """The first integer of a serialised call. Version 1 had none, and began with 0 or 1."""

    VERSION = 2


class Field:
    """After the version come pairs of a field and one integer, for the options that are given.

    A field that is marked "array" also takes the call's next array, after q, k and v. Where a
    comment names no value, the integer is 1.
    """

    MASK = 0  # The last field, with no integer of its own. A `MaskCode` follows.
    HEADS_FIRST = 1
    FLOAT_OUT = 2
    BIAS = 3  # Array.
    RELATIVE_BIAS = 4  # Array; the table's entry for a distance of 0.
    SHARED_SINKS = 5  # Array.
    SINKS_PER_HEAD = 6  # Array.
    SCALE = 7  # The first real is the scale. The other two are the soft cap and the dropout rate.
    BIAS_ORDER = 8  # A `BiasOrder`.
    PRECISION = 9  # A `Precision`.
    Q_BLOCK = 10  # Its size, as for the next three.
    KV_BLOCK = 11
    BACKWARD_Q_BLOCK = 12
    BACKWARD_KV_BLOCK = 13
    ALIBI_SLOPES = 14  # Array.
    SEED = 15  # Array: one integer, or the two 32-bit words of a key.
    SEQUENCE_NUMBERS = 16  # Array: those that dropout uses, which a shard could not tell.
    HEAD_NUMBERS = 17  # Array, likewise.
    Q_BEGINS = 18  # Array, as for the next three.
    Q_ENDS = 19
    KV_BEGINS = 20
    KV_ENDS = 21
    PACKED = 22
    PAGES = 23  # Array; the table's width.
    POSITIONS = 24  # A `PositionsKind`.
    Q_OFFSET = 25  # The offset.
    Q_OFFSETS = 26  # Array; its `PerRow` form.
    KV_OFFSET = 27
    KV_OFFSETS = 28
    FINITE_BIAS_IS_ADDED = 29  # Only -inf hides a pair.
    PRECISION_WHEN_RUN = 30  # Comes first. PyTorch's operators make it the `PRECISION` then set.


class MaskCode:
    """Each is followed by what its comment lists. An operator's operands are masks in turn."""

    FULL = 0
    CAUSAL = 1
    WINDOW = 2  # Left and right.
    CHUNKED = 3  # The size.
    PREFIX = 4  # A `PerRow` form, with its constant or its array.
    SEGMENTS = 5  # A `PaddingId`, and two arrays.
    DENSE = 6  # A `DensePolicy`, and an array.
    PER_HEAD = 7  # The number of operands.
    BOTH = 8
    EITHER = 9
    COMPLEMENT = 10
    BLOCK_SPARSE = 11  # Two block sizes, and an array.
    NEIGHBORHOOD = 12  # Three numbers each for the grid, the window and the dilation.
    SQUARE_GRID = 13  # The queries, the keys, and two arrays: see native/square_masks.h.
    SQUARE_RUNS = 14  # Likewise.


class PerRow:
    CONSTANT = 0
    SCALAR_ARRAY = 1
    LIST = 2


class PositionsKind:
    OFFSET = 1
    BOTTOM_RIGHT = 2


# An argument that chooses by name takes the lower-case names of one of the next five.


class BiasOrder:
    AFTER_CAP = 0
    BEFORE_CAP = 1
    BEFORE_SCALE = 2


class Precision:
    TENSOR = 0
    BF16 = 1
    INT8 = 2
    INT16 = 3


class PaddingId:
    NEGATIVE = 0
    ZERO = 1
    NONE = 2


class DensePolicy:
    PREFER_SEGMENTS = 0
    REQUIRE_SEGMENTS = 1
    KEEP_DENSE = 2


class CacheType:
    F32 = 0
    BF16 = 1
    F16 = 2
    INT8 = 3
    INT4 = 4


class Wanted:
    """Bits for the optional arrays of backward, which follow dO in this order."""

    D_LSE = 1
    D_Q = 2
    D_K = 4
    D_V = 8
    D_BIAS = 16
    D_SINKS = 32
    ONLY_WEIGHTS = 64  # From the reference, in place of all those.


class Step:
    """What a serialised call is run for."""

    FORWARD = 0
    BACKWARD = 1
    CHECK = 2
    REFERENCE = 3
    WEIGHTS = 4
    PAIRS = 5
    TOP_KEYS = 6  # This and the rest take a call of the indexer, whose weights stand for v.
    KEY_SCORES = 7
    CHECK_INDEXER = 8
    REFERENCE_TOP_KEYS = 9
    REFERENCE_KEY_SCORES = 10


class PairBit:
    """What `Step.PAIRS` tells of a pair. The higher bits are its entry in a relative bias."""

    VISIBLE = 1
    KEPT = 2
    FIRST_OF_ENTRY = 4


def by_name(codes: type) -> dict[str, int]:
    return {name.lower(): code for name, code in vars(codes).items() if name.isupper()}
