// ARM64 with the dot product extension: Raspberry Pi 5, RK3588, Apple M1.
#pragma once

#include "arm_128.h"

constexpr int TILE_GROUPS = 2, TILE_TOKENS = 4;

#include "arm_quads.h"
