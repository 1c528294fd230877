#pragma once

#include "jk_emulator/narrow_float.h"

JK_NARROW_FLOAT(__nv_bfloat16, bfloat16, 8)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
