/* mlp.h - a gated MLP's first half, for dense layers and for experts. */
#pragma once

#include "kernels/cpu/layers/rows.h"

float gelu_tanh(float x);

/* work.activated = glu(gate(input), up(input)), for a batch of rows. It uses work.projected. */
void mlp_activate(const struct device *device, const struct mlp *mlp, const struct cpu_batch *batch,
                  const float *input);
