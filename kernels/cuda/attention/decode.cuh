/* decode.cuh - how decode attention shares out a step's contexts.
 *
 * The contexts of all decoded rows are laid end to end, in runs of up to 16 tokens, and each worker
 * takes an equal stretch of that line. A worker is a warp for each KV head, so its warps read the
 * same pages at the same time. For each row that it touches it leaves a partial softmax, at the
 * slot that is the sum of the two's numbers. A second kernel merges each row's, always in one
 * order.
 *
 * Scores are in units of log 2 throughout.
 */
#pragma once

#include "kernels/cuda/runtime/kv.cuh"

/* Merging shorter parts costs more than they spread. */
constexpr uint32_t LEAST_WORKER_RUNS = 2;

struct decode_line {
    const decode_row *rows; /* `count` of them, and one more that marks the end */
    uint32_t count;
    uint32_t listed_window; /* what the line holds of a context, or 0 for all */
    uint32_t workers;
    uint32_t heads;
    uint32_t head_dim;
    float *part_sums;    /* [slot][head][head_dim] */
    float2 *part_scales; /* [slot][head]: the score that has weight 1, and the sum of weights */

    DEVICE_INLINE uint32_t first_run(uint32_t row) const
    {
        return rows[row].first_runs[listed_window > 0];
    }

    DEVICE_INLINE uint32_t runs_for_each_worker() const
    {
        return max((first_run(count) + workers - 1) / workers, LEAST_WORKER_RUNS);
    }
};

/* decode.cu: leaves the parts. */
decode_line attend_decode(const struct pass &pass, const struct attention &attention,
                          uint32_t multiprocessors, cudaStream_t stream);

/* decode_merge.cu: attended = the merged parts, with any sinks and gates. */
void merge_decode_parts(const struct pass &pass, const struct attention &attention,
                        const decode_line &line);
