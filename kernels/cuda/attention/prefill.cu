/* prefill.cu - attention for sequences with many rows: their parts, and which kernels take them.
 *
 * A prompt's queries read each key many times. So KV in FP8 is widened to 16 bits once, into the
 * workspace, and the kernels read that as they would the pool. The sequences whose KV fits there
 * together make a round. One that doesn't fit alone goes a few heads at a time.
 */
#include <numeric>

#include "kernels/cuda/attention/prefill.cuh"

/* Parts count their queries as if every layer had groups of this size, which divides each layer's.
 */
static uint32_t common_group(const device_config &config)
{
    uint32_t group = config.shape.heads / config.shape.kv_heads;
    for (uint32_t layer = 0; layer < config.shape.layers; layer++)
        if (uint32_t kv_heads = config.cache.layers[layer].need.kv_heads)
            group = std::gcd(group, config.shape.heads / kv_heads);
    return group;
}

/* Gives the sequence its widened pages in the last round, or in a new one if that is full. */
static kv_lists join_round(struct device *device, const step_sequence &sequence,
                           uint32_t first_part)
{
    const device_config &config = device->config;
    std::vector<prefill_round> &rounds = device->prefill_rounds;
    block_range blocks[KV_GROUPS] = {};
    bool fits = !rounds.empty();
    for (cache_group group : {CACHE_FULL, CACHE_WINDOW}) {
        if (config.cache.format != KV_FP8 || !config.cache.shape.block_pages[group])
            continue;
        blocks[group] = widened_blocks(sequence, group, config.cache.shape.window);
        fits = fits && rounds.back().pages[group] + blocks[group].count <=
                           widened_bytes(&config) / widest_widened_page(&config);
    }
    if (!fits)
        rounds.push_back({first_part, 0, {}});

    kv_lists widened = {};
    for (int group = 0; group < KV_GROUPS; group++) {
        widened.origins[group] = rounds.back().pages[group] - blocks[group].first;
        rounds.back().pages[group] += blocks[group].count;
    }
    return widened;
}

void list_prefill(struct device *device, const step *step, launch_sizes &sizes)
{
    uint32_t group = common_group(device->config);
    prefill_part *parts = device->staged.prefill_parts;
    device->prefill_rounds.clear();
    for (uint32_t i = 0; i < step->counts->sequences; i++) {
        const step_sequence &sequence = step->sequences[i];
        if (decodes(device, step, sequence))
            continue;
        prefill_part part = {sequence, kv_lists_of(device, sequence),
                             join_round(device, sequence, sizes.prefill_parts), 0};
        for (; part.first_query < sequence.rows * group; part.first_query += PREFILL_QUERIES) {
            parts[sizes.prefill_parts++] = part;
            device->prefill_rounds.back().parts++;
        }
    }

    /* The parts with the most keys go first, so that a kernel doesn't end on a long one. */
    for (const prefill_round &round : device->prefill_rounds)
        std::sort(parts + round.first_part, parts + round.first_part + round.parts,
                  [=](const auto &a, const auto &b) {
                      return a.sequence.position + a.first_query / group >
                             b.sequence.position + b.first_query / group;
                  });
}

prefill_cost estimate_prefill(const struct pass &pass, const struct attention &attention)
{
    const double item_us = 2, key_dims_per_us = 9000;
    const struct device *device = pass.device;
    const attention_params &params = attention.params;
    const cache_layout &cache = device->config.cache;
    prefill_cost cost = {};
    if (pass.sizes.prefill_parts == 0 || device->prefill_rounds.size() != 1 ||
        !takes_prefill_sm90(pass, params.head_dim,
                            cache.format == KV_FP8 ? WIDENED_TOKENS : cache.shape.block_tokens))
        return cost;

    /* The softmax takes as long in narrow heads. Each half of a wide one has all the scores. */
    uint32_t group = common_group(device->config),
             halves = divide_up(params.head_dim, MOST_VALUE_DIMS);
    uint32_t items = params.heads / group * halves, dims = std::max(params.head_dim, 96U);
    for (uint32_t i = 0; i < pass.sizes.prefill_parts; i++) {
        const prefill_part &part = device->staged.prefill_parts[i];
        uint32_t keys = part.sequence.position + part.first_query / group;
        keys = std::min(keys, params.window ? params.window : keys) + PREFILL_QUERIES / 2;
        double us = item_us + double(keys) * dims / key_dims_per_us;
        cost = {cost.items + items, cost.total_us + items * us, std::max(cost.longest_us, us)};
    }
    return cost;
}

static void attend_plain(const struct pass &pass, const prefill_job &job)
{
    (takes_prefill_sm90(pass, job.head_dim, job.kv.page_tokens) ? prefill_sm90 : prefill_mma)(pass,
                                                                                              job);
}

static void attend_widened(const struct pass &pass, const layer_kv &kv, prefill_job job,
                           const prefill_round &round)
{
    uint32_t pages = round.pages[kv.group], head_bytes = widened_head_bytes(kv.head_dim);
    uint64_t room = widened_bytes(&pass.config()) / head_bytes / pages;
    uint32_t each = divide_up(kv.kv_heads, divide_up(kv.kv_heads, room));
    job.parts += round.first_part;
    job.part_count = round.parts;
    for (uint32_t first = 0; first < kv.kv_heads; first += each) {
        uint32_t heads = std::min(each, kv.kv_heads - first);
        job.kv = {pass.space.widened, pages,   heads * head_bytes,
                  WIDENED_TOKENS,     nullptr, 1,
                  kv.group,           first,   heads};
        widen_kv(pass, kv, job);
        attend_plain(pass, job);
    }
}

void attend_prefill(const struct pass &pass, const struct attention &attention,
                    uint32_t multiprocessors)
{
    const struct device *device = pass.device;
    const attention_params &params = attention.params;
    layer_kv kv = kv_of_layer(device->config, attention.layer);
    uint32_t group = params.heads / params.kv_heads;
    prefill_job job = {{},
                       pass.space.metadata.prefill_parts,
                       pass.sizes.prefill_parts,
                       group / common_group(device->config),
                       params.heads,
                       group,
                       params.head_dim,
                       params.window ? params.window : 1U << 31,
                       params.scale * LOG2_E,
                       params.gated,
                       attention.sinks,
                       multiprocessors};

    /* The warm-up records its launches, and never runs them, before there is a pool or a step. */
    if (!kv.is_fp8) {
        const void *pool = device->pool ? device->pool : device->workspace_block;
        job.kv = {static_cast<const char *>(pool) + kv.place.byte,
                  std::max(device->pool_pages, 1U),
                  device->config.page.bytes,
                  kv.block_tokens,
                  pass.batch.page_ids + kv.place.page,
                  kv.block_pages,
                  kv.group,
                  0,
                  kv.kv_heads};
        attend_plain(pass, job);
    } else if (device->prefill_rounds.empty()) {
        attend_widened(pass, kv, job, {0, 1, {1, 1}});
    } else {
        for (const prefill_round &round : device->prefill_rounds)
            attend_widened(pass, kv, job, round);
    }
}
