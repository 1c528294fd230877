"""The structs of `geometry.h`, `bias.h` and `common.h`, as the kernels take them."""

from ctypes import c_float, c_int64, c_uint32

from jit_kernels.families.divisor import Divisor32
from jit_kernels.families.structs import KernelStruct


class Axis(KernelStruct):
    _fields_ = (
        ("window", Divisor32),
        ("count", Divisor32),
        ("size", c_uint32),
        ("period", c_uint32),
        ("shift", c_uint32),
        ("first_wrapped", c_uint32),
        ("first_edge", c_uint32),
    )


class Geometry(KernelStruct):
    _fields_ = (("axes", Axis * 3), ("tokens", c_uint32))


class PackBiasParams(KernelStruct):
    _fields_ = (
        ("head_stride", c_int64),
        ("query_stride", c_int64),
        ("key_stride", c_int64),
        ("heads", c_uint32),
        ("tokens", c_uint32),
        ("padded_tokens", c_uint32),
        ("has_bias", c_uint32),
        ("dtype", c_uint32),
    )


class AttentionParams(KernelStruct):
    _fields_ = (
        ("geometry", Geometry),
        ("windows", c_uint32),
        ("groups", c_uint32),
        ("windows_per_block", c_uint32),
        ("tiles", c_uint32),
        ("heads", c_uint32),
        ("head_dim", c_uint32),
        ("scale", c_float),
        ("masked_score", c_float),
        ("head_scales_dtype", c_uint32),
        ("has_head_scales", c_uint32),
        ("has_padding", c_uint32),
        ("cosine", c_uint32),
        ("allow_tf32", c_uint32),
        ("needs_dbias", c_uint32),
        ("needs_dscales", c_uint32),
        ("needs_dpadding", c_uint32),
    )
