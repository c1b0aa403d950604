"""What each op is. TensorFlow's ops are spelled `LikeThis`, TFLite's `LIKE_THIS`, and torch's `like_this`."""

from __future__ import annotations

import re
from functools import lru_cache
from math import inf


class Ops:
    """The ops whose whole name fits one of some patterns, which allow for versions such as `V2`."""

    def __init__(self, *patterns: str | Ops) -> None:
        self._pattern: str = "|".join(p._pattern if isinstance(p, Ops) else "|".join(p.split()) for p in patterns)
        # Compiled on first use, since listing a checkpoint needs few of them.
        self._fits = lru_cache(maxsize=4096)(lambda kind: re.fullmatch(rf"(?:{self._pattern})(V\d)?", kind) is not None)

    def __contains__(self, kind: str) -> bool:
        return self._fits(kind)


CONSTANT = Ops("Const HostConst")
VARIABLE = Ops("Variable VarHandleOp AutoReloadVariable VAR_HANDLE")
PLACEHOLDER = Ops("Placeholder PlaceholderWithDefault")

# Ops that give out their first input.
PASSES_THROUGH = Ops(
    "Identity IdentityN RefIdentity StopGradient PreventGradient Snapshot EnsureShape CheckNumerics",
    "PlaceholderWithDefault GuaranteeConst Print",
)
KEEPS_VALUES = Ops(PASSES_THROUGH, "ReadVariableOp Cast READ_VARIABLE CAST")
RESHAPES = Ops("Reshape ExpandDims Squeeze Transpose RESHAPE EXPAND_DIMS SQUEEZE TRANSPOSE")
QUANTISES = Ops(r"Dequantize QuantizeAndDequantize FakeQuantWithMinMax(Args|Vars|VarsPerChannel) (DE)?QUANTIZE")
REARRANGES = Ops(KEEPS_VALUES, RESHAPES, "StridedSlice Slice Split SplitV Unpack Pack Concat Tile Reverse Unique")
READS_SHAPE = Ops(
    "Shape ShapeN Size Rank ZerosLike OnesLike VariableShape TensorArraySize TensorListLength TensorListElementShape",
    r"SHAPE RANK ZEROS_LIKE new_\w+ [a-z]\w*_like",
)
READS_FIRST = Ops(r"[a-z]\w*_as to")  # any other operand gives only a shape, a dtype or a device
# Ops whose first output has the shape of their first input, or at least its batch size.
KEEPS_SHAPE = Ops(
    "StopGradient Cast ZerosLike OnesLike Reverse ReverseSequence BiasAdd FusedBatchNorm",
    "Relu6? LeakyRelu Elu Selu Sigmoid Tanh Softmax",
)
KEEPS_BATCH = Ops("Conv[23]D DepthwiseConv2dNative (Max|Avg)Pool(3D)? Resize(Bilinear|NearestNeighbor)")

MOVES_VALUES = Ops(REARRANGES, "STRIDED_SLICE SLICE SPLIT(_V)? UNPACK PACK CONCATENATION TILE REVERSE_V2")
# With constants for their other operands, these scale and shift each value. A division must be by the constant.
DIVIDES = Ops("RealDiv Div DivNoNan DIV")
AFFINE = Ops(DIVIDES, "Add Sub Mul Neg BiasAdd FusedBatchNorm ADD SUB MUL NEG")

# Ops that make a choice, by the side of a limit on which each value falls.
FIXED_LIMITS = {
    **dict.fromkeys(("Relu", "LeakyRelu", "Elu", "Selu", "RELU", "LEAKY_RELU", "PRELU", "ELU"), (0.0,)),
    **dict.fromkeys(("Relu6", "RELU6"), (0.0, 6.0)),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "HARD_SWISH": (-3.0, 3.0),
}
CLIPS = Ops("Maximum Minimum ClipByValue MAXIMUM MINIMUM")  # their limits are operands, as are those below
SPLITS_ABOVE = Ops("Greater LessEqual GREATER LESS_EQUAL")  # the limit itself goes with the values below it
SPLITS_BELOW = Ops("Less GreaterEqual LESS GREATER_EQUAL")
TESTS_EQUALITY = Ops("(Not)?Equal (NOT_)?EQUAL")
EXTREMES = Ops("Max Min REDUCE_M(AX|IN)")  # over an axis
SIGN = Ops("Sign SIGN")
BUCKETS = Ops("Bucketize BUCKETIZE")
SEARCHES_SORTED = Ops("(Upper|Lower)Bound")
# Ops that have no finite result, or a rule of their own, where this operand is zero.
POLES = {
    **dict.fromkeys(("RealDiv", "Div", "DivNoNan", "Xdivy", "Xlogy", "DIV"), 1),
    **dict.fromkeys(("Log", "Rsqrt", "Reciprocal", "Inv", "Pow", "LOG", "RSQRT", "POW"), 0),
}
SHIFTS = Ops(r"Add Sub BiasAdd \w*BatchNorm\w* _?Fused\w+ ADD SUB")  # where the other operands are not data
# The least and the greatest result, where an op has them.
RANGES = {
    **dict.fromkeys(("Relu", "Abs", "Square", "SquaredDifference", "Sqrt", "Exp", "Softplus"), (0.0, inf)),
    **dict.fromkeys(("RELU", "ABS", "SQUARE", "SQUARED_DIFFERENCE", "SQRT", "EXP", "ComplexAbs"), (0.0, inf)),
    **dict.fromkeys(("Sigmoid", "Softmax", "LOGISTIC", "SOFTMAX", "RELU_0_TO_1"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Softsign", "Sin", "Cos", "TANH", "SIN", "COS", "RELU_N1_TO_1"), (-1.0, 1.0)),
    **dict.fromkeys(("Relu6", "RELU6"), (0.0, 6.0)),
}
KEEPS_RANGE = Ops(
    KEEPS_VALUES, RESHAPES, "(Max|Avg)Pool(3D)? Max Min Mean (Strided)?Slice (MAX|AVERAGE)_POOL_2D REDUCE_M(AX|IN) MEAN"
)

# Ops that take weights.
ONE_HOT = Ops("OneHot ONE_HOT")
GATHER = Ops("Gather ResourceGather GATHER EMBEDDING_LOOKUP")
LOOKS_UP_ROWS = Ops(GATHER, r"\w*Gather\w* Slice StridedSlice")
CONTRACTS = Ops(r"\w*MatMul Einsum FULLY_CONNECTED BATCH_MATMUL")
CONVOLVES = Ops(r"\w*Conv[23][Dd]\w* Conv \w*CONV(_[23]D)?(_TRANSPOSE)?")
BATCH_NORM = Ops(r"\w*BatchNorm\w*")
RECURRENT = Ops(r"\w*(LSTM|GRU|RNN)\w*")
_NORM_INPUTS = {1: "gamma", 2: "beta", 3: "moving_mean", 4: "moving_variance"}
# What Keras calls the weight at each position, where an op has a place for one.
WEIGHT_INPUTS = {
    **{op: {1: "kernel"} for op in ("MatMul", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2")},
    "_FusedMatMul": {1: "kernel", 2: "bias"},
    "_FusedConv2D": {1: "kernel", 2: "bias"},
    "DepthwiseConv2dNative": {1: "depthwise_kernel"},
    "FusedDepthwiseConv2dNative": {1: "depthwise_kernel", 2: "bias"},
    "BiasAdd": {1: "bias"},
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _NORM_INPUTS),
}

# Ops that have branches or bodies. TF1 builds both of Switch and Merge nodes.
CALL = Ops("(Stateful)?PartitionedCall")
WHILE = Ops("(Stateless)?While WHILE")
BRANCHES = Ops("(Stateless)?(If|Case) IF")
SWITCH, MERGE = Ops("(Ref)?Switch"), Ops("(Ref)?Merge")
ENTER, EXIT, BACK_EDGE = Ops("(Ref)?Enter"), Ops("(Ref)?Exit"), Ops("(Ref)?NextIteration")
# The attributes that name a body, and how many of the op's inputs come before the body's arguments.
BODIES = {"f": 0, "body": 0, "cond": 0, "then_branch": 1, "else_branch": 1, "branches": 1}
CARRIES = Ops(KEEPS_VALUES, SWITCH, ENTER)  # its first input, also into a TF1 branch or loop

TAKES_KERNEL = Ops(CONTRACTS, CONVOLVES, BATCH_NORM, RECURRENT, WHILE, BRANCHES, ENTER, "BiasAdd")
# A weight that reaches any other op is a table, which is only added, joined or looked up.
MULTIPLIES = Ops(
    CONTRACTS,
    CONVOLVES,
    BATCH_NORM,
    RECURRENT,
    WHILE,
    CALL,
    r"Mul\w* \w*Div\w* MUL DIV",
    r"(?=[a-z])\w*(conv|linear|mul|einsum|div|norm|prelu|lstm|gru|rnn|dot|attention)\w* (?=[a-z])\w*m[mv]",
)

# Ops that have state.
ASSIGNS = Ops("Assign AssignVariableOp ASSIGN_VARIABLE")
INCREMENTS = Ops("Assign(Add|Sub)(VariableOp)?")
UPDATES = Ops(r"(Resource)?(Sparse)?Apply\w+")  # an optimizer's step
RANDOM = Ops(r"(Stateless)?(Random|TruncatedNormal|Multinomial)\w* ParameterizedTruncatedNormal")
TABLE = Ops(r"(Anonymous)?(Mutable)?(Dense)?HashTable(OfTensors)?")
TABLE_KEYS, TABLE_VALUES = "_keys", "_values"  # the attributes in which importers put a table's entries
PARSES_EXAMPLES = Ops("ParseExample")
DECODES = Ops(r"Decode\w+ Parse\w+")
FILLS_TABLE = Ops("LookupTableImport InitializeTable(FromTextFile)?")
READS_TABLE = Ops("LookupTable(Find|Size)")
TENSOR_ARRAY_FLOW = Ops("TensorArray(Scatter|Write|Split|Unpack)?")  # its float stands for the list
# Any other op with state may reach outside the process.
KEEPS_STATE_INSIDE = Ops(
    VARIABLE,
    RANDOM,
    WHILE,
    BRANCHES,
    CALL,
    TABLE,
    READS_TABLE,
    r"VarIsInitializedOp VariableShape ReadVariableOp Assign\w* Resource(Gather|Scatter)\w* Rng\w+ TensorArray\w*",
    r"Stack(Push|Pop|Close)? Assert Print(?!V2) CudnnRNN\w*",
)
REACHES_OUT = Ops(
    r".*(PyFunc|File|Dataset|Reader|Checkpoint|Rpc|Remote|Send|Recv|CandidateSampler).*",
    r"(Save|Restore|Debug|ImmutableConst|Abort|LoadAndRemap|GenerateVocab|XlaCallModule).*",
)
