/* model.h - a case's base weights on a device: one layer, and a table that is also the head. */
#pragma once

#include "kernels/kernels.h"
#include "tests/drivers/kernels/case.h"

struct test_model {
    struct device *device;
    uint32_t layer;
    uint32_t window;
    struct matrix table;
    struct projection qkv, o, gate_up, down;
    struct mixture mixture; /* in place of the last two */
    struct norm attention_norm, mlp_norm, final_norm, q_norm, k_norm;
};

/* Opens the device, which the caller closes. */
struct test_model model_load(const struct test_case *test);
