/* The sampler's draws against distributions worked out by hand from each setting's definition. */
#include "tests/unit/unit.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/kernels.h"
#include "protocol/step_memory.h"

#define TOKENS 6
#define VOCAB_LIMIT 64
#define OUTPUTS 250
#define DRAWS 20000

/* Not in order, and with a tie. The entropy is 1.545, and the surprises lie from it by 0.76, 0.63,
 * 1.67, 0.16, 0.76 and 0.66. */
static const double probabilities[TOKENS] = {0.10, 0.40, 0.04, 0.25, 0.10, 0.11};

struct rig {
    struct device *device;
    void *memory;
    struct step step;
};

static int open_rig(void **state)
{
    const struct device_config config = {
        .threads = 2,
        .shape = {1, 8, 8, 1, 1, 8, .vocab = TOKENS},
        .limits = {OUTPUTS, 1, .outputs = OUTPUTS, .adjustments = TOKENS, .vocab = VOCAB_LIMIT},
    };
    static float logits[OUTPUTS][VOCAB_LIMIT];
    for (size_t i = 0; i < OUTPUTS; i++)
        for (size_t token = 0; token < TOKENS; token++)
            logits[i][token] = log(probabilities[token]) + 2;

    struct rig *rig = *state = xcalloc(1, sizeof *rig);
    rig->device = device_open(&config, 0);
    assert_non_null(rig->device);
    assert_true(device_activation_write(rig->device, ACTIVATION_LOGITS, OUTPUTS, logits[0]));
    rig->memory = xcalloc(1, step_memory_bytes(&config.limits));
    rig->step = step_in_memory(rig->memory, &config.limits);
    rig->step.counts->outputs = OUTPUTS;
    return 0;
}

static int close_rig(void **state)
{
    struct rig *rig = *state;
    device_close(rig->device);
    free(rig->memory);
    free(rig);
    return 0;
}

static struct step_output unfiltered(void)
{
    return (struct step_output){.vocab = TOKENS,
                                .target = NO_TOKEN,
                                .temperature = 1,
                                .top_p = 1,
                                .typical_p = 1,
                                .mask = NO_MASK};
}

/* Neighbouring seeds and positions, as requests have. */
static void count_draws(struct rig *rig, struct step_output output, uint32_t *counts)
{
    for (output.seed = 0; output.seed < DRAWS / OUTPUTS; output.seed++) {
        for (output.position = 0; output.position < OUTPUTS; output.position++)
            rig->step.outputs[output.position] = output;
        assert_true(device_sample(rig->device, &rig->step));
        for (size_t i = 0; i < OUTPUTS; i++) {
            struct token_logprob chosen = rig->step.results[i].chosen;
            assert_true(chosen.token < TOKENS);
            assert_true(fabs(chosen.logprob - log(probabilities[chosen.token])) < 1e-6);
            counts[chosen.token]++;
        }
    }
}

/* Each count is within four standard deviations, so a token of weight 0 is never drawn. */
static void expect_weights(struct rig *rig, struct step_output output, const double *weights)
{
    uint32_t counts[TOKENS] = {0};
    count_draws(rig, output, counts);
    double total = 0;
    for (size_t token = 0; token < TOKENS; token++)
        total += weights[token];
    for (size_t token = 0; token < TOKENS; token++) {
        double p = weights[token] / total;
        if (fabs(counts[token] - DRAWS * p) > 4 * sqrt(DRAWS * p * (1 - p)))
            fail_msg("token %zu came %u times, not about %.0f", token, counts[token], DRAWS * p);
    }
}

#define EXPECT(output, ...) expect_weights(*state, output, (const double[TOKENS]){__VA_ARGS__})

static void test_draws_follow_the_softmax_at_each_temperature(void **state)
{
    struct step_output output = unfiltered();
    EXPECT(output, 10, 40, 4, 25, 10, 11);
    output.temperature = 0.5F;
    EXPECT(output, 100, 1600, 16, 625, 100, 121);
    output.temperature = 1e-40F;
    EXPECT(output, 0, 1, 0, 0, 0, 0);
    output.temperature = 0;
    EXPECT(output, 0, 1, 0, 0, 0, 0);
}

static void test_top_k_keeps_the_likeliest_and_their_ties(void **state)
{
    struct step_output output = unfiltered();
    output.top_k = 3;
    EXPECT(output, 0, 40, 0, 25, 0, 11);
    output.top_k = 4;
    EXPECT(output, 10, 40, 0, 25, 10, 11);
}

static void test_top_p_keeps_the_token_that_crosses_it(void **state)
{
    struct step_output output = unfiltered();
    output.top_p = 0;
    EXPECT(output, 0, 1, 0, 0, 0, 0);
    output.top_p = 0.64F;
    EXPECT(output, 0, 40, 0, 25, 0, 0);
    output.top_p = 0.66F;
    EXPECT(output, 0, 40, 0, 25, 0, 11);
    output.top_p = 0.8F;
    EXPECT(output, 10, 40, 0, 25, 10, 11);
}

static void test_min_p_is_relative_to_the_likeliest_after_temperature(void **state)
{
    struct step_output output = unfiltered();
    output.min_p = 0.26F;
    EXPECT(output, 0, 40, 0, 25, 0, 11);
    output.temperature = 0.5F;
    EXPECT(output, 0, 1600, 0, 625, 0, 0);
}

static void test_typical_p_can_drop_the_likeliest(void **state)
{
    struct step_output output = unfiltered();
    output.typical_p = 0.2F;
    EXPECT(output, 0, 0, 0, 25, 0, 0);
    output.typical_p = 0.3F;
    EXPECT(output, 0, 40, 0, 25, 0, 0);
    output.typical_p = 0.7F;
    EXPECT(output, 0, 40, 0, 25, 0, 11);
}

static void test_each_filter_sees_what_the_last_one_left(void **state)
{
    struct step_output output = unfiltered();
    output.top_k = 3;
    output.top_p = 0.8F; /* of 0.76, which the first two hold */
    EXPECT(output, 0, 40, 0, 25, 0, 0);
}

static void test_masks_and_adjustments_come_before_the_filters(void **state)
{
    struct rig *rig = *state;
    struct step_output output = unfiltered();
    output.mask = 0;
    rig->step.masks[0] = ~(1U << 1);
    output.adjustments = 2;
    rig->step.adjustments[0] = (struct step_adjustment){3, -INFINITY, 1, 0};
    rig->step.adjustments[1] = (struct step_adjustment){2, logf(10), 1, logf(2)};
    EXPECT(output, 10, 0, 20, 0, 10, 11);
    output.top_k = 2;
    EXPECT(output, 0, 0, 20, 0, 0, 11);
}

/* A logit is log(p e^2), so halving it takes the root and doubling it the square. */
static void test_repetition_lowers_logits_of_either_sign(void **state)
{
    struct rig *rig = *state;
    struct step_output output = unfiltered();
    output.adjustments = 2;
    rig->step.adjustments[0] = (struct step_adjustment){1, 0, 2, 0};
    rig->step.adjustments[1] = (struct step_adjustment){2, 0, 2, 0};
    EXPECT(output, 0.10, sqrt(0.40) / M_E, 0.04 * 0.04 * M_E * M_E, 0.25, 0.10, 0.11);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_draws_follow_the_softmax_at_each_temperature),
        cmocka_unit_test(test_top_k_keeps_the_likeliest_and_their_ties),
        cmocka_unit_test(test_top_p_keeps_the_token_that_crosses_it),
        cmocka_unit_test(test_min_p_is_relative_to_the_likeliest_after_temperature),
        cmocka_unit_test(test_typical_p_can_drop_the_likeliest),
        cmocka_unit_test(test_each_filter_sees_what_the_last_one_left),
        cmocka_unit_test(test_masks_and_adjustments_come_before_the_filters),
        cmocka_unit_test(test_repetition_lowers_logits_of_either_sign),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
