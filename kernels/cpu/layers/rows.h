/* rows.h - what most kernels are made of: a projection, then some work on each row by itself. */
#pragma once

#include "kernels/cpu/project.h"

typedef void row_function(const struct device *device, const void *context, uint32_t row);

/* Calls the function for each of the step's rows, on all threads. */
void for_each_row(const struct device *device, row_function *function, const void *context);

static inline float *row_of(float *activation, uint32_t row, size_t width)
{
    return activation + row * width;
}

static inline float *projected_row(const struct device *device, uint32_t row)
{
    return row_of(device->work.projected, row, cpu_projected_stride(&device->config));
}

/* The job of projecting every row into work.projected, as one module. A caller with stacked ones
 * sets the widths. */
struct projecting projecting_rows(const struct device *device, const struct projection *projection,
                                  const float *input);
