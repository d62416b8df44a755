/* model.h - a case's base weights on a device: one layer, and a table that is also the head. */
#pragma once

#include "kernels/kernels.h"
#include "tests/drivers/kernels/case.h"

struct test_model {
    struct device *device;
    struct vocab_matrix table;
    struct vocab_matrix head; /* with the same matrix */
    struct norm attention_norm;
    struct attention attention;
    struct delta_net delta_net; /* in its place */
    struct projection o;
    struct block_end attention_end;
    struct mlp mlp;
    struct mixture mixture; /* in its place */
    struct block_end mlp_end;
    struct layer_inputs inputs;
    struct input_block input_block;
    struct block_end input_end;
};

/* Opens the device, which the caller closes. */
struct test_model model_load(const struct test_case *test);
