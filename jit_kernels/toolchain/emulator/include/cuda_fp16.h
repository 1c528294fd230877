#pragma once

#include "jk_emulator/narrow_float.h"

JK_NARROW_FLOAT(__half, half, 5)
using half = __half;
using half2 = __half2;
