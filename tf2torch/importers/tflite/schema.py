"""The names that TFLite's schema gives its operators and their options."""

# By their codes.
OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM
MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS
SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2
GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG
SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT
UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE
MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5
SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO
RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE
RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD
STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE
STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE
STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE
STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
""".split()  # noqa: SIM905

# Each table of options by its number in the union, with its fields in order: `name:type=default`. A type is a code of
# `struct`, or `*` and a code for a vector; without one it is int32. `-` is a field that is no longer used.
OPTIONS = {
    1: "padding:b stride_w stride_h fused_activation_function:b dilation_w_factor=1 dilation_h_factor=1 "
    "quantized_bias_type:b",
    2: "padding:b stride_w stride_h depth_multiplier fused_activation_function:b dilation_w_factor=1 "
    "dilation_h_factor=1",
    3: "num_channels num_columns_per_channel:*i embedding_dim_per_channel:*i",
    4: "type:b",
    5: "padding:b stride_w stride_h filter_width filter_height fused_activation_function:b",
    6: "rank fused_activation_function:b asymmetric_quantize_inputs:?",
    7: "fused_activation_function:b asymmetric_quantize_inputs:?",
    8: "fused_activation_function:b weights_format:b keep_num_dims:? asymmetric_quantize_inputs:? "
    "quantized_bias_type:b",
    9: "beta:f",
    10: "axis fused_activation_function:b",
    11: "fused_activation_function:b pot_scale_int16:?=1",
    12: "fused_activation_function:b",
    13: "radius bias:f alpha:f beta:f",
    14: "fused_activation_function:b cell_clip:f proj_clip:f kernel_type:b asymmetric_quantize_inputs:?",
    15: "- - align_corners:? half_pixel_centers:?",
    16: "subgraph:I",
    17: "new_shape:*i",
    18: "ngram_size max_skip_size include_all_ngrams:?",
    19: "block_size",
    20: "combiner:b",
    21: "fused_activation_function:b",
    23: "axis batch_dims",
    27: "keep_dims:?",
    28: "fused_activation_function:b pot_scale_int16:?=1",
    29: "fused_activation_function:b",
    30: "squeeze_dims:*i",
    31: "time_major:? fused_activation_function:b asymmetric_quantize_inputs:?",
    32: "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:?",
    35: "num_splits",
    37: "in_data_type:b out_data_type:b",
    40: "output_type:b",
    49: "padding:b stride_w stride_h fused_activation_function:b quantized_bias_type:b",
    50: "validate_indices:?",
    55: "out_type:b",
    57: "output_type:b",
    58: "min:f max:f num_bits narrow_range:?",
    59: "values_count axis",
    61: "axis",
    64: "num axis",
    69: "fused_activation_function:b cell_clip:f proj_clip:f merge_outputs:? time_major:?=1 "
    "asymmetric_quantize_inputs:?",
    70: "time_major:? fused_activation_function:b merge_outputs:? asymmetric_quantize_inputs:?",
    71: "fused_activation_function:b cell_clip:f proj_clip:f time_major:? asymmetric_quantize_inputs:? "
    "diagonal_recurrent_tensors:?",
    74: "align_corners:? half_pixel_centers:?",
    75: "alpha:f",
    77: "mode:b",
    79: "num_splits",
    80: "idx_out_type:b=2",
    87: "seq_dim batch_dim",
    92: "then_subgraph_index else_subgraph_index",
    93: "cond_subgraph_index body_subgraph_index",
    94: "block_size",
    101: "adj_x:? adj_y:? asymmetric_quantize_inputs:?",
    102: "exclusive:? reverse:?",
    103: "init_subgraph_index",
    106: "padding:b stride_d stride_w stride_h fused_activation_function:b dilation_d_factor=1 dilation_w_factor=1 "
    "dilation_h_factor=1",
    107: "table_id key_dtype:b value_dtype:b",
    111: "container:s shared_name:s",
    114: "seed:q seed2:q",
    115: "boundaries:*f",
    116: "approximate:?",
}
# The first union is full, so later operators have a second one.
MORE_OPTIONS = {
    1: "dimension:q",
    2: "broadcast_dimensions:*q",
    3: "start_indices:*q limit_indices:*q strides:*q",
    4: "window_strides:*q padding:*q lhs_dilation:*q rhs_dilation:*q window_reversal:*? input_batch_dimension:q "
    "input_feature_dimension:q input_spatial_dimensions:*q kernel_input_feature_dimension:q "
    "kernel_output_feature_dimension:q kernel_spatial_dimensions:*q output_batch_dimension:q "
    "output_feature_dimension:q output_spatial_dimensions:*q feature_group_count:q batch_group_count:q "
    "precision_config:*I",
    5: "call_target_name:s has_side_effect:? backend_config:s api_version called_computations:*i custom_attributes:*B",
    6: "dimensions:*q body_subgraph_index",
    7: "indices_are_sorted:? update_window_dims:*q inserted_window_dims:*q scatter_dims_to_operand_dims:*q "
    "index_vector_dim:q unique_indices:? update_computation_subgraph_index",
    8: "comparison_direction:I compare_type:I",
    9: "slice_sizes:*q",
    10: "edge_padding_low:*q edge_padding_high:*q interior_padding:*q",
    11: "iota_dimension:q",
    12: "lhs_batching_dimensions:*q rhs_batching_dimensions:*q lhs_contracting_dimensions:*q "
    "rhs_contracting_dimensions:*q precision_config:*I",
    13: "window_dimensions:*q window_strides:*q base_dilations:*q window_dilations:*q padding:*q body_subgraph_index",
    14: "dimension:q is_stable:? comparator_subgraph_index",
    15: "cond_subgraph_index body_subgraph_index",
    16: "offset_dims:*q collapsed_slice_dims:*q start_index_map:*q index_vector_dim:q slice_sizes:*q "
    "indices_are_sorted:?",
    17: "permutation:*q",
    19: "algorithm:b",
    20: "reduce_function",
    21: "name:s decomposition_subgraph_index composite_attributes:*B composite_attributes_format:b version",
    23: "branch_subgraph_indices:*i",
}

ENUMS = {
    "padding": ("SAME", "VALID"),
    "fused_activation_function": ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"),
    "weights_format": ("DEFAULT", "SHUFFLED4x16INT8"),
    "kernel_type": ("FULL", "BASIC"),
    "combiner": ("SUM", "MEAN", "SQRTN"),
    "mode": ("REFLECT", "SYMMETRIC"),
}
DTYPE_OPTIONS = frozenset(
    (
        "quantized_bias_type",
        "in_data_type",
        "out_data_type",
        "output_type",
        "out_type",
        "idx_out_type",
        "key_dtype",
        "value_dtype",
    )
)
# The options that number a subgraph, and the attributes that name it in the op graph, which are TensorFlow's.
SUBGRAPH_OPTIONS = {
    "subgraph": "f",
    "cond_subgraph_index": "cond",
    "body_subgraph_index": "body",
    "then_subgraph_index": "then_branch",
    "else_subgraph_index": "else_branch",
    "branch_subgraph_indices": "branches",
    "init_subgraph_index": "initializer",
    "decomposition_subgraph_index": "decomposition",
    "comparator_subgraph_index": "comparator",
    "update_computation_subgraph_index": "update_computation",
    "called_computations": "called_computations",
}
