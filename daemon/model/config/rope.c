/* Each formula takes its f32 steps in the order that transformers does, because a frequency's last
 * bit is multiplied by the position. Torch divides a number by a tensor through the reciprocal. */
#include "model/config/rope.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "model/config/config.h"

struct rope {
    const json_t *parameters;
    double theta;
    double factor; /* 0 when not given */
    uint32_t original_positions;
    uint32_t head_dim;
};

/* One over pair i's unscaled frequency. */
static float period(const struct rope *rope, uint32_t i)
{
    /* f32 operands, raised in double so that every C library rounds the power alike. */
    double base = (float)rope->theta, exponent = (float)(2 * i) / (float)rope->head_dim;
    return (float)pow(base, exponent);
}

static void extend_context(struct model_config *model, double positions)
{
    model->max_positions = MAX(model->max_positions, (uint32_t)fmin(positions, MAX_POSITIONS));
}

static bool require(double value, const char *key, struct error *err)
{
    return value > 0 || fail(err, ERR_INVALID, "this kind of RoPE scaling needs %s", key);
}

static bool scale_linear(const struct rope *rope, struct model_config *model, struct error *err)
{
    if (!require(rope->factor, "factor", err))
        return false;
    for (uint32_t i = 0; i < rope->head_dim / 2; i++)
        model->ropes[0].frequencies[i] /= (float)rope->factor;
    extend_context(model, model->max_positions * rope->factor);
    return true;
}

static bool scale_llama3(const struct rope *rope, struct model_config *model, struct error *err)
{
    double low = 0, high = 0, original = rope->original_positions;
    if (!json_read_number(rope->parameters, "low_freq_factor", 1e-6, 1e6, &low, err) ||
        !json_read_number(rope->parameters, "high_freq_factor", 1e-6, 1e6, &high, err) ||
        !require(rope->factor, "factor", err) || !require(low, "low_freq_factor", err) ||
        !require(high - low, "a high_freq_factor above its low_freq_factor", err))
        return false;
    float factor = (float)rope->factor;
    for (uint32_t i = 0; i < rope->head_dim / 2; i++) {
        float frequency = model->ropes[0].frequencies[i];
        float wavelength = 1 / frequency * (float)(2 * M_PI);
        float kept = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
        if (wavelength > (float)(original / low))
            model->ropes[0].frequencies[i] = frequency / factor;
        else if (wavelength >= (float)(original / high))
            model->ropes[0].frequencies[i] = (1 - kept) * frequency / factor + kept * frequency;
    }
    return true;
}

static double yarn_gain(double factor, double strength)
{
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static bool read_yarn_scale(const json_t *parameters, double factor, float *out, struct error *err)
{
    double strength = 0, all_dimensions = 0;
    if (!json_read_number(parameters, "mscale", 0, 100, &strength, err) ||
        !json_read_number(parameters, "mscale_all_dim", 0, 100, &all_dimensions, err))
        return false;
    double scale = strength > 0 && all_dimensions > 0
                       ? yarn_gain(factor, strength) / yarn_gain(factor, all_dimensions)
                       : yarn_gain(factor, 1);
    if (!json_read_number(parameters, "attention_factor", 1e-3, 1e3, &scale, err))
        return false;
    *out = (float)scale;
    return true;
}

/* The pair that turns this many times over the original context. */
static double pair_with_turns(const struct rope *rope, double turns)
{
    return rope->head_dim * log(rope->original_positions / (turns * 2 * M_PI)) /
           (2 * log(rope->theta));
}

static bool scale_yarn(const struct rope *rope, struct model_config *model, struct error *err)
{
    double fast = 0, slow = 0;
    double factor =
        rope->factor > 0 ? rope->factor : (double)model->max_positions / rope->original_positions;
    bool truncate = true;
    if (!json_read_number(rope->parameters, "beta_fast", 0, 1e6, &fast, err) ||
        !json_read_number(rope->parameters, "beta_slow", 0, 1e6, &slow, err) ||
        !json_read_bool(rope->parameters, "truncate", &truncate, err) ||
        !read_yarn_scale(rope->parameters, factor, &model->ropes[0].scale, err))
        return false;

    double low = pair_with_turns(rope, fast > 0 ? fast : 32);
    double high = pair_with_turns(rope, slow > 0 ? slow : 1);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, rope->head_dim - 1);
    float width = (float)(high == low ? 0.001 : high - low);
    for (uint32_t i = 0; i < rope->head_dim / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)low) / width, 0), 1);
        float stretched = 1 / ((float)factor * period(rope, i));
        model->ropes[0].frequencies[i] =
            stretched * (1 - kept) + model->ropes[0].frequencies[i] * kept;
    }
    extend_context(model, rope->original_positions * factor);
    return true;
}

static const struct {
    const char *name;
    bool (*scale)(const struct rope *rope, struct model_config *model, struct error *err);
} kinds[] = {
    {"default", NULL},        {"mrope", NULL}, /* its three axes are equal for text */
    {"linear", scale_linear}, {"llama3", scale_llama3}, {"yarn", scale_yarn},
};

/* What may stand in the config itself or among the RoPE parameters. NULL is allowed. */
static bool read_shared_keys(const json_t *object, struct rope *rope, struct error *err)
{
    double rotated = 1;
    if (!json_read_number(object, "rope_theta", 1.001, 1e15, &rope->theta, err) ||
        !json_read_number(object, "partial_rotary_factor", 0, 1, &rotated, err))
        return false;
    if (rotated != 1)
        return fail(err, ERR_UNSUPPORTED,
                    "partial_rotary_factor is %g; lorad rotates whole heads only", rotated);
    return true;
}

static bool read_original_positions(const json_t *object, struct rope *rope, struct error *err)
{
    return json_read_count(object, "original_max_position_embeddings", 1, MAX_POSITIONS,
                           &rope->original_positions, err);
}

static bool find_parameters(const json_t *config, const json_t **out, struct error *err)
{
    static const char *const keys[] = {"rope_parameters", "rope_scaling"}; /* the last one wins */
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = json_field(config, keys[i]);
        if (value && !json_is_object(value))
            return fail(err, ERR_INVALID, "%s must be an object", keys[i]);
        if (json_object_size(value) > 0)
            *out = value;
    }
    if (json_field(*out, "full_attention") || json_field(*out, "sliding_attention"))
        return fail(err, ERR_UNSUPPORTED,
                    "rope_parameters differ by layer type; lorad needs one set");
    return true;
}

bool rope_read(const json_t *config, const json_t *override, double default_theta,
               struct model_config *model, struct error *err)
{
    const json_t *stored = NULL;
    if (!find_parameters(config, &stored, err))
        return false;
    struct rope rope = {.parameters = override ? override : stored,
                        .theta = default_theta,
                        .original_positions = model->max_positions,
                        .head_dim = model->shape.head_dim};
    const char *kind = NULL;
    if (!read_shared_keys(config, &rope, err) || !read_shared_keys(stored, &rope, err) ||
        !read_shared_keys(override, &rope, err) ||
        !read_original_positions(rope.parameters, &rope, err) ||
        !read_original_positions(config, &rope, err) ||
        !json_read_number(rope.parameters, "factor", 1e-3, 1e6, &rope.factor, err) ||
        !json_read_string(rope.parameters, "type", &kind, err) ||
        !json_read_string(rope.parameters, "rope_type", &kind, err))
        return false;
    if (!kind && override && rope.factor > 0)
        return fail(err, ERR_INVALID, "a factor needs a rope_type: linear, llama3 or yarn");

    model->ropes[0].pairs = rope.head_dim / 2;
    model->ropes[0].scale = 1;
    for (uint32_t i = 0; i < rope.head_dim / 2; i++)
        model->ropes[0].frequencies[i] = 1 / period(&rope, i);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(kind ? kind : "default", kinds[i].name) == 0)
            return !kinds[i].scale || kinds[i].scale(&rope, model, err);
    return fail(err, ERR_UNSUPPORTED,
                "rope_type '%s' is not supported; choose default, linear, llama3 or yarn with "
                "--rope-scaling",
                kind);
}
