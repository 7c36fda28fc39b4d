"""Operations that NumPy and SciPy have no name for. They are composites, so they work on plain arrays too."""

from autodiff.ops.activations import (
    batch_norm,
    elu,
    l2_loss,
    leaky_relu,
    relu,
    relu6,
    selu,
    softmax_cross_entropy,
    softsign,
)
from autodiff.ops.arithmetic import (
    add_n,
    check_numerics,
    cumsum,
    div_no_nan,
    rsqrt,
    segment_max,
    segment_min,
    segment_sum,
    squared_difference,
)
from autodiff.ops.arrays import band_part, depth_to_space, matrix_diag, quantize, scatter_add, space_to_depth
from autodiff.ops.images import crop_and_resize, resize
from autodiff.ops.windows import avg_pool, conv2d, conv2d_transpose, depthwise_conv2d, max_pool
from autodiff.transforms.derivatives import stop_gradient

__all__ = [
    "add_n",
    "avg_pool",
    "band_part",
    "batch_norm",
    "check_numerics",
    "conv2d",
    "conv2d_transpose",
    "crop_and_resize",
    "cumsum",
    "depth_to_space",
    "depthwise_conv2d",
    "div_no_nan",
    "elu",
    "l2_loss",
    "leaky_relu",
    "matrix_diag",
    "max_pool",
    "quantize",
    "relu",
    "relu6",
    "resize",
    "rsqrt",
    "scatter_add",
    "segment_max",
    "segment_min",
    "segment_sum",
    "selu",
    "softmax_cross_entropy",
    "softsign",
    "space_to_depth",
    "squared_difference",
    "stop_gradient",
]
