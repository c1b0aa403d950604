"""The names of weights and scopes that several recipes share. Keras' own spelling comes first."""

import re

KERNEL = ("kernel", "_kernel", "weights", "weight", "w", "W")
BIAS = ("bias", "biases", "b")
GAMMA = ("gamma", "scale", "weight", "g")
BETA = ("beta", "offset", "bias", "b")
MEAN = ("moving_mean", "running_mean")
VARIANCE = ("moving_variance", "running_var", "moving_var")
RECURRENT_KERNEL = "recurrent_kernel"
RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")

# Hand-written layers are less regular. These are by torch's usual names, and the patterns may match part of a name.
OWN_STATISTICS = {"running_mean": "mean", "running_var": "var", "weight": "gamma|scale", "bias": "beta|offset|shift"}
OWN_WEIGHT = tuple(dict.fromkeys(("weight", *KERNEL, *GAMMA, "a_2", "alpha")))
OWN_BIAS = tuple(dict.fromkeys((*BIAS, *BETA, "shift", "b_2")))

# The scopes around a recurrent cell's weights.
CELL = re.compile(r".*_cell(_\d+)?")
STACK = re.compile(r"stacked_rnn_cells(_\d+)?")
STACKED_CELL = re.compile(r"(cell_)?\d+")
TF1_CELL = re.compile(r".*(lstm|gru|rnn)(_?block)?(_?fused)?_?cell(_\d+)?", re.IGNORECASE)
WRAPPER = re.compile(rf"_?cells?|{CELL.pattern}|(stack_)?bidirectional_rnn|rnn|{STACK.pattern}")
FORWARD = re.compile(r"forward_.*|fw")
BACKWARD = re.compile(r"backward_.*|bw")
RECURRENT_ATTRIBUTES = ("cell", "forward_layer", "backward_layer")
PARTS_OF_A_CELL = ("gates", "candidate", "projection")
# A parameter of a torch module: its name in a cell, its layer's number, and its direction.
RECURRENT_KEY = re.compile(r"(weight_ih|weight_hh|weight_hr|bias_ih|bias_hh)(?:_l(\d+)(_reverse)?)?")
