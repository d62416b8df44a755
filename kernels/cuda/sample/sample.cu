/* sample.cu - log-probabilities and the choice of a token, as struct step_output defines them.
 *
 * One cluster for each output. Nothing is sorted: a filter is a threshold, found by narrowing a
 * histogram three times. The histogram adds integers, so its result doesn't depend on the order in
 * which threads arrive. A thread remembers which of its octets still hold a candidate, so that once
 * a filter has left few, a pass costs little whatever the vocabulary.
 */
#include <cfloat>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/sample/cluster.cuh"
#include "kernels/random.h"

using u64 = unsigned long long;

/* Gumbel noise spans less than this, so a token further below the best can't be drawn. */
constexpr float FARTHEST_GAP = 50;

/* An octet for each thread. */
DEVICE_INLINE uint32_t round_tokens()
{
    return 8 * cluster_threads();
}

/* A score and its token as one integer, larger for the better and then for the lower token.
 * Zero stands for no token. */
DEVICE_INLINE u64 ranked(float score, uint32_t token)
{
    uint32_t bits = __float_as_uint(score + 0.0F);
    return u64(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | ~token;
}

DEVICE_INLINE uint32_t token_of(u64 rank)
{
    return ~uint32_t(rank);
}

DEVICE_INLINE float score_of(u64 rank)
{
    uint32_t bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & ~(1U << 31) : ~bits);
}

DEVICE_INLINE u64 cluster_best(u64 rank)
{
    return cluster_reduce(rank, [](u64 a, u64 b) { return max(a, b); });
}

struct logit_row {
    float *logits;
    uint32_t vocab;
    const uint32_t *mask; /* or NULL */

    template <typename Visit>
    DEVICE_INLINE void each_of(uint32_t first, const octet &values, Visit visit) const
    {
        uint32_t allowed = mask ? mask[first / 32] >> first % 32 : 0xff;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (first + i < vocab && (allowed >> i & 1))
                visit(first + i, values.at[i]);
    }

    /* Calls visit(token, logit) for this thread's share of the tokens that the mask allows. */
    template <typename Visit> DEVICE_INLINE void each(Visit visit) const
    {
#pragma unroll 2
        for (uint32_t first = 8 * cluster_thread(); first < vocab; first += round_tokens())
            each_of(first, load_octet(logits + first), visit);
    }

    /* The same for the octets whose largest logit is high enough. Bit i of `rounds` says that there
     * may be one in round i, i + 64 and so on. Returns the bits for which there was. */
    template <typename IsHigh, typename Visit>
    DEVICE_INLINE u64 each_high(u64 rounds, IsHigh is_high, Visit visit) const
    {
        u64 found = 0;
        for (uint32_t start = 8 * cluster_thread(); start < vocab; start += 64 * round_tokens()) {
            auto first_of = [&](u64 left) {
                return left ? start + (__ffsll(left) - 1) * round_tokens() : vocab;
            };
            uint32_t first = first_of(rounds);
            octet next = first < vocab ? load_octet(logits + first) : octet{};
            for (u64 left = rounds; first < vocab;) {
                octet values = next;
                u64 later = left & (left - 1);
                uint32_t following = first_of(later);
                if (following < vocab)
                    next = load_octet(logits + following);
                float largest = values.at[0];
#pragma unroll
                for (int i = 1; i < 8; i++)
                    largest = fmaxf(largest, values.at[i]);
                if (is_high(largest)) {
                    found |= left ^ later;
                    each_of(first, values, visit);
                }
                left = later;
                first = following;
            }
        }
        return found;
    }

    /* This thread's best token among those that rank below `limit`. */
    DEVICE_INLINE u64 best_below(u64 limit) const
    {
        u64 best = 0;
        each([&](uint32_t token, float logit) {
            u64 rank = ranked(logit, token);
            best = rank < limit && logit > -INFINITY ? max(best, rank) : best;
        });
        return best;
    }

    /* The same for the thread that has the limit's token, whose whole warp calls it and shares the
     * work. */
    DEVICE_INLINE u64 next_of_owner(u64 limit) const
    {
        u64 best = 0;
        for (uint32_t first = (token_of(limit) & (round_tokens() - 8)) + lane_id() * round_tokens();
             first < vocab; first += 32 * round_tokens())
            each_of(first, load_octet(logits + first), [&](uint32_t token, float logit) {
                u64 rank = ranked(logit, token);
                best = rank < limit ? max(best, rank) : best;
            });
        for (int bit = 1; bit < 32; bit *= 2)
            best = max(best, __shfl_xor_sync(ALL_LANES, best, bit));
        return best;
    }
};

/* The tokens still in the draw. A token's gap is how far it lies below the best, over the
 * temperature, so its probability is in proportion to exp(-gap). */
struct candidates {
    logit_row row;
    float best;
    float temperature;
    float widest_gap;
    uint32_t last_key = UINT32_MAX;
    float typical_gap = 0;
    uint32_t last_typical_key = UINT32_MAX;
    u64 rounds = ~0ULL; /* as in each_high; set it again before letting more tokens in */

    static DEVICE_INLINE uint32_t key_of(float gap)
    {
        return __float2uint_rz(gap * 0x1p26F); /* saturates */
    }

    static DEVICE_INLINE u64 mass_of(float gap)
    {
        return __expf(-gap) * 0x1p40F;
    }

    DEVICE_INLINE uint32_t typical_key_of(float gap) const
    {
        return key_of(fabsf(gap - typical_gap));
    }

    /* The widest gap that is within both limits. */
    DEVICE_INLINE float last_gap() const
    {
        /* From 2^24 on, the floats are whole numbers. */
        float key = last_key < 1 << 24 ? nextafterf(last_key + 1, 0) : __uint2float_rz(last_key);
        return last_key == UINT32_MAX ? widest_gap : fminf(widest_gap, key * 0x1p-26F);
    }

    template <typename Visit> DEVICE_INLINE void each(Visit visit)
    {
        float scale = 1 / temperature, last = last_gap();
        auto is_near = [&](float logit) { return (best - logit) * scale <= last; };
        rounds = row.each_high(rounds, is_near, [&](uint32_t token, float logit) {
            /* Fused into a sum in one pass and not in another, it would give two keys. */
            float gap = __fmul_rn(best - logit, scale);
            if (gap <= last &&
                (last_typical_key == UINT32_MAX || typical_key_of(gap) <= last_typical_key))
                visit(token, gap);
        });
    }

    DEVICE_INLINE u64 best_below(u64 limit)
    {
        u64 found = 0;
        each([&](uint32_t token, float) {
            u64 rank = ranked(row.logits[token], token);
            found = rank < limit ? max(found, rank) : found;
        });
        return found;
    }
};

using bin_scan = cub::BlockScan<u64, SAMPLE_THREADS>;
static __shared__ bin_scan::TempStorage scan_storage;
static __shared__ ulonglong2 bins[SAMPLE_THREADS]; /* two for each thread */

/* Shared memory adds only 32 bits at once, and retries a wider sum until nobody interferes. */
DEVICE_INLINE void add_to_bin(uint32_t bin, u64 weight)
{
    auto *halves = reinterpret_cast<uint32_t *>(bins) + 2 * bin;
    uint32_t low = weight, before = atomicAdd(&halves[0], low);
    uint32_t high = (weight >> 32) + (before + low < before);
    if (high)
        atomicAdd(&halves[1], high);
}

/* The least key such that the candidates up to it weigh needed(their whole weight), or all keys if
 * they never do. describe(gap, &key) returns a candidate's weight. If the keys are those of the
 * gaps, it narrows the candidates as it goes. */
template <bool BY_GAP, typename Describe, typename Needed>
__device__ __noinline__ uint32_t find_threshold(candidates &shared_draw, Describe describe,
                                                Needed needed_of)
{
    __shared__ u64 still_needed;
    __shared__ uint32_t found_bin;

    u64 prefix = 0, needed = 0;
    for (int shift = 22; shift >= 0; shift -= 11) {
        bins[threadIdx.x] = {0, 0};
        __syncthreads();
        candidates draw = shared_draw; /* in registers */
        u64 farthest = 0;              /* the weight of the last key, which many may have */
        /* Keys below the prefix's are most of them, and need no weighing. */
        float nearest = BY_GAP ? __uint2float_rz((prefix << 11 << shift) >> 1) * 0x1p-26F : 0;
        draw.each([&](uint32_t, float gap) {
            if (gap < nearest)
                return;
            uint32_t key;
            u64 weight = describe(gap, &key), digits = (u64(key) << 1) >> shift;
            if (digits >> 11 != prefix || !weight)
                return;
            if (key == UINT32_MAX)
                farthest += weight;
            else
                add_to_bin(digits & 2047, weight);
        });
        if (farthest)
            add_to_bin((u64(UINT32_MAX) << 1) >> shift & 2047, farthest);
        shared_draw.rounds = draw.rounds;

        auto [first, second] = combine_blocks(bins[threadIdx.x], [](ulonglong2 a, ulonglong2 b) {
            return ulonglong2{a.x + b.x, a.y + b.y};
        });
        u64 before, whole;
        bin_scan(scan_storage).ExclusiveSum(first + second, before, whole);
        needed = shift == 22 ? max(needed_of(whole), 1ULL) : needed;
        if (whole < needed)
            return UINT32_MAX;
        if (before < needed && needed <= before + first + second) {
            bool in_second = before + first < needed;
            found_bin = 2 * threadIdx.x + in_second;
            still_needed = needed - before - (in_second ? first : 0);
        }
        __syncthreads();
        prefix = prefix << 11 | found_bin;
        needed = still_needed;
        if (BY_GAP)
            shared_draw.last_key = min(u64(draw.last_key), (((prefix + 1) << shift) - 1) >> 1);
    }
    return prefix >> 1;
}

/* A logit that at least `count` tokens reach, or -INFINITY: the worst of the best tokens of that
 * many groups of threads. `own_best` is this thread's. */
DEVICE_INLINE float reached_by(uint32_t count, u64 own_best)
{
    float best = own_best && count <= cluster_threads() ? score_of(own_best) : -INFINITY;
    for (uint32_t bit = 1; bit < 32 && count <= cluster_threads() / 2 / bit; bit *= 2)
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
    return cluster_reduce(best, [](float a, float b) { return fminf(a, b); });
}

DEVICE_INLINE void apply_filters(candidates &draw, const step_output &output, u64 own_best)
{
    auto share = [](float p) { return [=](u64 whole) { return u64(ceil(double(whole) * p)); }; };
    if (output.top_k > 0 && output.top_k < output.vocab) {
        float least = reached_by(output.top_k, own_best);
        draw.last_key = draw.key_of((draw.best - least) * (1 / draw.temperature));
        draw.last_key = find_threshold<true>(
            draw, [](float gap, uint32_t *key) { return *key = candidates::key_of(gap), 1ULL; },
            [top_k = output.top_k](u64) { return u64(top_k); });
    }
    if (output.top_p < 1) {
        /* All tokens beyond this gap together weigh less than what top_p leaves out. */
        float tail = logf(output.vocab / (1 - output.top_p)) + 1;
        draw.last_key = find_threshold<true>(
            draw,
            [tail](float gap, uint32_t *key) {
                *key = gap > tail ? UINT32_MAX : candidates::key_of(gap);
                return candidates::mass_of(gap);
            },
            share(output.top_p));
    }
    if (output.typical_p < 1) {
        /* A token's surprise less the entropy is its gap less the mean gap. */
        float mass = 0, moment = 0;
        draw.each([&](uint32_t, float gap) {
            mass += __expf(-gap);
            moment += __expf(-gap) * gap;
        });
        draw.typical_gap = cluster_sum(moment) / cluster_sum(mass);
        draw.last_typical_key = find_threshold<false>(
            draw,
            [&](float gap, uint32_t *key) {
                return *key = draw.typical_key_of(gap), draw.mass_of(gap);
            },
            share(output.typical_p));
    }
}

/* Noise is below ln 2 for each leading zero of its bits, and one more. That spares most tokens the
 * logarithms, since the winner scores no less than the best token does. */
DEVICE_INLINE uint32_t draw_token(candidates draw, const step_output &output, uint32_t best)
{
    uint64_t stream = random_bits(random_bits(output.seed, 0), output.position);
    float least =
        output.typical_p < 1 ? -INFINITY : random_gumbel(output.seed, output.position, best);
    u64 winner = 0;
    draw.each([&](uint32_t token, float gap) {
        if (0.7F * (__clzll(random_bits(stream, token)) + 1) - gap < least)
            return;
        float noise = random_gumbel(output.seed, output.position, token);
        winner = max(winner, ranked(noise - gap, token));
    });
    return token_of(cluster_best(winner));
}

/* Log-probabilities among the candidates. Tokens too far off to be drawn are listed too; the
 * thresholds never saw those, so top_k is counted again. */
__device__ __noinline__ void report_candidates(candidates draw, uint32_t token,
                                               const step_output &output, step_result &result)
{
    float mass = 0;
    draw.each([&](uint32_t, float gap) { mass += __expf(-gap); });
    float log_total = logf(cluster_sum(mass));
    auto logprob_of = [&](float logit) {
        return mode_gives_logits(logprobs_mode(output.logprobs_mode))
                   ? logit / draw.temperature
                   : (logit - draw.best) / draw.temperature - log_total;
    };
    if (cluster_thread() == 0)
        result.chosen = {token, logprob_of(draw.row.logits[token])};

    bool is_filtered = output.temperature != 0;
    uint32_t top_k = is_filtered && output.top_k ? output.top_k : UINT32_MAX;
    uint32_t wanted = min(output.top_logprobs, output.vocab);
    draw.widest_gap = is_filtered ? fminf(-logf(output.min_p), FLT_MAX) : FLT_MAX;
    draw.rounds = ~0ULL;
    u64 mine = wanted ? draw.best_below(~0ULL) : 0, last = 0;
    for (uint32_t i = 0; i < wanted; i++) {
        u64 next = cluster_best(mine);
        if (next == 0 || (i >= top_k && score_of(next) != score_of(last))) {
            if (cluster_thread() == 0)
                result.top[i] = {NO_TOKEN, 0};
            continue;
        }
        last = next;
        if (next != mine)
            continue;
        result.top[i] = {token_of(mine), logprob_of(score_of(mine))};
        mine = draw.best_below(mine);
    }
    await_cluster();
}

/* Adjusts the logits in place for the choice, and puts them back after it. `filtered` is where to
 * report the candidates, or NULL. Of the raw logits, `own_best` is this thread's best and `best`
 * that of all. */
DEVICE_INLINE uint32_t choose(logit_row row, u64 own_best, u64 best, const step_output &output,
                              step_adjustment *adjustments, step_result *filtered)
{
    for (uint32_t i = cluster_thread(); i < output.adjustments; i += cluster_threads()) {
        step_adjustment &change = adjustments[i];
        float raw = row.logits[change.token], z = raw + change.bias;
        z = (z > 0 ? z / change.repetition : z * change.repetition) - change.penalty;
        row.logits[change.token] = isnan(z) ? -INFINITY : fminf(z, FLT_MAX);
        change.bias = raw;
    }
    if (output.adjustments || row.mask) {
        await_cluster();
        own_best = row.best_below(~0ULL);
        best = cluster_best(own_best);
    }
    uint32_t token = token_of(best);
    candidates draw = {row, score_of(best), 1, FARTHEST_GAP};
    if (best && output.temperature != 0) {
        draw.temperature = output.temperature;
        draw.widest_gap = fminf(-logf(output.min_p), FARTHEST_GAP);
        apply_filters(draw, output, own_best);
        token = draw_token(draw, output, token);
    }
    if (filtered && token != NO_TOKEN)
        report_candidates(draw, token, output, *filtered);

    for (uint32_t i = cluster_thread(); i < output.adjustments; i += cluster_threads())
        row.logits[adjustments[i].token] = adjustments[i].bias;
    if (output.adjustments)
        await_cluster();
    return token;
}

__global__ __launch_bounds__(SAMPLE_THREADS) void sample(step_metadata metadata, float *logits_OV,
                                                         uint32_t stride, step_result *results)
{
    const step_output output = metadata.outputs[blockIdx.y];
    step_result &result = results[blockIdx.y];
    logit_row row = {logits_OV + uint64_t(blockIdx.y) * stride, output.vocab, nullptr};

    /* One pass finds this thread's best and its share of the softmax's denominator. */
    float largest = -3e38F, total = 0;
    uint32_t largest_token = NO_TOKEN;
    bool finite = true;
    row.each([&](uint32_t token, float logit) {
        finite &= isfinite(logit);
        float smaller = __expf(-fabsf(logit - largest));
        total = logit > largest ? total * smaller + 1 : total + smaller;
        largest_token = logit > largest ? token : largest_token;
        largest = fmaxf(largest, logit);
    });
    u64 mine = ranked(largest, largest_token), best = cluster_best(mine);
    float top = score_of(best);
    float log_total = logf(cluster_sum(finite ? total * __expf(largest - top) : NAN));
    if (isnan(log_total)) {
        if (cluster_thread() == 0)
            result.chosen = {NO_TOKEN, 0};
        return;
    }
    auto mode = logprobs_mode(output.logprobs_mode);
    if (mode_gives_logits(mode))
        top = log_total = 0;

    /* A plain greedy choice changes nothing, so the raw numbers serve. */
    bool is_filtered = mode_is_processed(mode) && output.target == NO_TOKEN &&
                       (output.temperature != 0 || output.adjustments || output.mask != NO_MASK);

    /* Each round takes the best that is left, and only its warp looks for another. */
    for (uint32_t i = 0; !is_filtered && i < min(output.top_logprobs, output.vocab); i++) {
        u64 taken = cluster_best(mine);
        if (!__any_sync(ALL_LANES, taken == mine))
            continue;
        u64 next = row.next_of_owner(taken);
        if (taken == mine) {
            result.top[i] = {token_of(mine), score_of(mine) - top - log_total};
            mine = next;
        }
    }

    uint32_t token = output.target;
    if (token == NO_TOKEN) {
        if (output.mask != NO_MASK)
            row.mask = metadata.masks + uint64_t(output.mask) * (stride / 32);
        if (output.adjustments)
            await_cluster(); /* all have read the raw logits */
        token =
            choose(row, ranked(largest, largest_token), best, output,
                   metadata.adjustments + output.first_adjustment, is_filtered ? &result : nullptr);
    }
    if (cluster_thread() == 0 && (!is_filtered || token == NO_TOKEN))
        result.chosen = {token, token == NO_TOKEN ? 0 : row.logits[token] - top - log_total};
}

/* A few outputs would leave most of the card idle. Large clusters can't use all of it, since each
 * lies within one group of multiprocessors. */
static uint32_t blocks_for(uint32_t outputs, struct card card)
{
    if (outputs > card.pairs)
        return 1;
    return 5 * outputs <= card.pairs ? 8 : 5 * outputs <= 2 * card.pairs ? 4 : 2;
}

void sample_outputs(struct device *device, uint32_t outputs)
{
    uint32_t blocks = blocks_for(outputs, device->card);
    launch_shape shape = {{blocks, outputs}, SAMPLE_THREADS};
    shape.overlaps = false;
    shape.cluster_blocks = blocks > 1 ? blocks : 0;
    launch(device, sample, shape, device->space.metadata, device->space.logits,
           device->config.limits.vocab, device->results);
}
