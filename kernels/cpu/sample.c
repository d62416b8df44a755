/* sample.c - from a row of logits to a token and log-probabilities, as struct step_output says. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/device.h"
#include "kernels/cpu/filter.h"
#include "kernels/random.h"

struct sampling {
    const struct device *device;
    const struct step *step;
};

static bool all_finite(const float *logits, uint32_t count)
{
    uint32_t finite = 0;
    for (uint32_t token = 0; token < count; token++)
        finite += fabsf(logits[token]) <= FLT_MAX;
    return finite == count;
}

/* Fills `top` with the largest logits themselves. Nearly every token fails the first test. */
static void find_top(const float *logits, uint32_t vocab, struct token_logprob *top, uint32_t count)
{
    for (uint32_t token = 0; count && token < vocab; token++) {
        if (token >= count && logits[token] <= top[count - 1].logprob)
            continue;
        uint32_t at = smaller(token, count - 1);
        for (; at && top[at - 1].logprob < logits[token]; at--)
            top[at] = top[at - 1];
        top[at] = (struct token_logprob){token, logits[token]};
    }
}

/* A token that is dropped gets -INFINITY. */
static void adjust(const struct sampling *job, const struct step_output *output, float *scores)
{
    for (uint32_t i = 0; i < output->adjustments; i++) {
        const struct step_adjustment *change =
            &job->step->adjustments[output->first_adjustment + i];
        if (change->token >= output->vocab)
            continue;
        float z = scores[change->token] + change->bias;
        z = z > 0 ? z / change->repetition : z * change->repetition;
        z -= change->penalty;
        scores[change->token] = isnan(z) ? -INFINITY : fminf(z, FLT_MAX);
    }
    if (output->mask == NO_MASK)
        return;
    const uint32_t *mask =
        job->step->masks + (size_t)output->mask * mask_words(&job->device->config.limits);
    for (uint32_t token = 0; token < output->vocab; token++)
        if (!(mask[token / 32] >> token % 32 & 1))
            scores[token] = -INFINITY;
}

/* Subtracting the largest first keeps the smallest temperatures from overflowing. */
static void gather_candidates(uint32_t vocab, float largest, float temperature,
                              struct candidates *c)
{
    uint32_t count = 0;
    for (uint32_t token = 0; token < vocab; token++) {
        float score = (c->scores[token] - largest) / temperature;
        c->tokens[count] = token;
        c->scores[count] = score;
        count += score > -INFINITY;
    }
    c->count = count;
}

/* random_gumbel is at most -log(d), where d is its random bits as a fraction. So a token can beat
 * the best so far only if d < exp(score - best), and nearly all are dismissed without a logarithm.
 * The bar is twice that, which covers any rounding. */
static uint32_t draw(const struct step_output *output, const struct candidates *c)
{
    uint64_t stream = random_bits(random_bits(output->seed, 0), output->position);
    uint32_t winner = NO_TOKEN;
    float best = -INFINITY, bar = INFINITY;
    for (uint32_t i = 0; i < c->count; i++) {
        float fraction = (float)(int64_t)(random_bits(stream, c->tokens[i]) >> 1) * 0x1p-63F;
        if (fraction > c->weights[i] * bar)
            continue;
        float value = c->scores[i] + random_gumbel(output->seed, output->position, c->tokens[i]);
        if (value > best) {
            best = value;
            bar = 2 * expf(-best);
            winner = c->tokens[i];
        }
    }
    return winner;
}

/* `shift` is what has been taken off the candidates' scores. */
static uint32_t choose(const struct sampling *job, const struct step_output *output,
                       const float *logits, struct candidates *c, float *shift)
{
    memcpy(c->scores, logits, output->vocab * sizeof *logits);
    adjust(job, output, c->scores);
    float largest = job->device->loops->maximum(c->scores, output->vocab);
    if (largest == -INFINITY)
        return NO_TOKEN;
    *shift = output->temperature > 0 ? largest / output->temperature : largest;
    if (output->temperature > 0) {
        gather_candidates(output->vocab, largest, output->temperature, c);
        filter_candidates(job->device->loops, output, c);
        return draw(output, c);
    }
    uint32_t token = 0;
    while (c->scores[token] != largest)
        token++;
    if (mode_is_processed(output->logprobs_mode))
        gather_candidates(output->vocab, largest, 1, c);
    return token;
}

/* Reports on the softmax of `count` scores, naming tokens by their place among them. With a
 * `shift`, it reports the scores plus that instead. */
static void report(const struct loops *loops, const float *scores, uint32_t count, uint32_t chosen,
                   uint32_t top, const float *shift, float *scratch, struct step_result *result)
{
    float largest = shift ? -*shift : loops->maximum(scores, count);
    float log_total = shift ? 0 : logf(loops->exponentiate(scratch, scores, count, largest, 1));
    find_top(scores, count, result->top, top);
    for (uint32_t i = 0; i < top; i++)
        result->top[i].logprob = result->top[i].logprob - largest - log_total;
    if (chosen < count)
        result->chosen = (struct token_logprob){chosen, scores[chosen] - largest - log_total};
}

static void report_candidates(const struct loops *loops, const struct candidates *c, uint32_t token,
                              uint32_t top, const float *shift, struct step_result *result)
{
    uint32_t chosen = 0;
    while (c->tokens[chosen] != token)
        chosen++;
    report(loops, c->scores, c->count, chosen, smaller(top, c->count), shift, c->weights, result);
    result->chosen.token = token;
    for (uint32_t i = 0; i < top; i++)
        result->top[i].token = i < c->count ? c->tokens[result->top[i].token] : NO_TOKEN;
}

static void sample_output(const void *context, uint32_t index, uint32_t thread)
{
    const struct sampling *job = context;
    const struct cpu_workspace *work = &job->device->work;
    const struct loops *loops = job->device->loops;
    const struct step_output *output = &job->step->outputs[index];
    struct step_result *result = &job->step->results[index];
    size_t stride = job->device->config.limits.vocab;
    const float *logits = work->logits + index * stride;
    struct candidates candidates = {
        .tokens = work->candidate_tokens + thread * stride,
        .scores = work->candidate_scores + thread * stride,
        .weights = work->candidate_weights + thread * stride,
        .keys = work->candidate_keys + thread * stride,
    };

    *result = (struct step_result){.chosen = {NO_TOKEN, 0}};
    if (!all_finite(logits, output->vocab))
        return;
    bool chooses = output->target == NO_TOKEN;
    float shift = 0, none = 0;
    uint32_t token = chooses ? choose(job, output, logits, &candidates, &shift) : output->target;
    uint32_t top = smaller(smaller(output->top_logprobs, MAX_TOP_LOGPROBS), output->vocab);
    bool as_logits = mode_gives_logits(output->logprobs_mode);
    if (!chooses || !mode_is_processed(output->logprobs_mode))
        report(loops, logits, output->vocab, token, top, as_logits ? &none : NULL,
               candidates.weights, result);
    else if (token != NO_TOKEN)
        report_candidates(loops, &candidates, token, top, as_logits ? &shift : NULL, result);
}

bool device_sample(struct device *device, const struct step *step)
{
    if (!cpu_is_sound(device))
        return false;
    struct sampling job = {device, step};
    threads_run(device->threads, step->counts->outputs, sample_output, &job);
    return true;
}
