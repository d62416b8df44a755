/* attend.cu - a layer's attention: prefill and decode, in turn or side by side.
 *
 * Decode attention is bound by memory, which part of the multiprocessors can keep busy, and prefill
 * attention by the tensor cores. Each has one block on a multiprocessor, so in a mixed step they
 * can divide the card between them.
 */
#include "kernels/cuda/attention/decode.cuh"
#include "kernels/cuda/attention/prefill.cuh"

static double decode_bytes(const struct pass &pass, const struct attention &attention)
{
    layer_kv kv = kv_of_layer(pass.config(), attention.layer);
    uint32_t runs = pass.device->staged.decode_rows[pass.sizes.decode_rows]
                        .first_runs[kv.group == CACHE_WINDOW];
    return 2.0 * runs * DECODE_RUN_TOKENS * kv.kv_heads * kv.token_bytes;
}

/* How many multiprocessors prefill gets beside decode, or 0 if they go in turn. The rates are a
 * rough model of an H100. */
static uint32_t prefill_share(const struct pass &pass, const struct attention &attention)
{
    const double memory_bytes_per_us = 3e6, block_bytes_per_us = 45e3, least_gain_us = 12;

    /* An item's loads queue behind decode's, unless FP8 leaves the memory some slack. */
    const double wait_us = pass.config().cache.format == KV_FP8 ? 0 : 5;
    prefill_cost prefill = estimate_prefill(pass, attention);
    if (prefill.items == 0 || pass.sizes.decode_rows == 0)
        return 0;

    uint32_t all = pass.card().multiprocessors, best = 0;
    double bytes = decode_bytes(pass, attention), best_us = INFINITY;
    for (uint32_t share = 1; share < all && share <= prefill.items; share++) {
        double us = std::max(prefill.us_on(share) + wait_us * divide_up(prefill.items, share),
                             bytes / block_bytes_per_us / (all - share));
        if (us < best_us) {
            best = share;
            best_us = us;
        }
    }
    double reading_us = bytes / memory_bytes_per_us;
    double in_turn_us = prefill.us_on(all) + std::max(reading_us, bytes / block_bytes_per_us / all);
    return std::max(best_us, reading_us) + least_gain_us < in_turn_us ? best : 0;
}

void kernel_attend(struct device *device, const struct attention *attention)
{
    const struct pass &pass = device->pass;
    uint32_t all = device->card.multiprocessors, share = prefill_share(pass, *attention);
    if (share) {
        CHECK(cudaEventRecord(device->forked, device->stream));
        CHECK(cudaStreamWaitEvent(device->branch, device->forked));
    }
    if (pass.sizes.prefill_parts > 0)
        attend_prefill(pass, *attention, share ? share : all);
    if (pass.sizes.decode_rows == 0)
        return;

    decode_line line =
        attend_decode(pass, *attention, all - share, share ? device->branch : device->stream);
    if (share) {
        CHECK(cudaEventRecord(device->joined, device->branch));
        CHECK(cudaStreamWaitEvent(device->stream, device->joined));
    }
    merge_decode_parts(pass, *attention, line);
}
