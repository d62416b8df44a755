#pragma once
#include <stdbool.h>
#include <stdint.h>

struct card {
    uint32_t multiprocessors;
    bool is_hopper;
};
