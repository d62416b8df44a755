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
    uint32_t width; /* of the part of a head that turns */
    struct rope_table *table;
};

/* One over pair i's unscaled frequency. */
static float period(const struct rope *rope, uint32_t i)
{
    /* f32 operands, raised in double so that every C library rounds the power alike. */
    double base = (float)rope->theta, exponent = (float)(2 * i) / (float)rope->width;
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
    for (uint32_t i = 0; i < rope->table->pairs; i++)
        rope->table->frequencies[i] /= (float)rope->factor;
    extend_context(model, model->max_positions * rope->factor);
    return true;
}

static bool scale_llama3(const struct rope *rope, struct model_config *model, struct error *err)
{
    (void)model;
    double low = 0, high = 0, original = rope->original_positions;
    if (!json_read_number(rope->parameters, "low_freq_factor", 1e-6, 1e6, &low, err) ||
        !json_read_number(rope->parameters, "high_freq_factor", 1e-6, 1e6, &high, err) ||
        !require(rope->factor, "factor", err) || !require(low, "low_freq_factor", err) ||
        !require(high - low, "a high_freq_factor above its low_freq_factor", err))
        return false;
    float factor = (float)rope->factor;
    for (uint32_t i = 0; i < rope->table->pairs; i++) {
        float frequency = rope->table->frequencies[i];
        float wavelength = 1 / frequency * (float)(2 * M_PI);
        float kept = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
        if (wavelength > (float)(original / low))
            rope->table->frequencies[i] = frequency / factor;
        else if (wavelength >= (float)(original / high))
            rope->table->frequencies[i] = (1 - kept) * frequency / factor + kept * frequency;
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
    return rope->width * log(rope->original_positions / (turns * 2 * M_PI)) /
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
        !read_yarn_scale(rope->parameters, factor, &rope->table->scale, err))
        return false;

    double low = pair_with_turns(rope, fast > 0 ? fast : 32);
    double high = pair_with_turns(rope, slow > 0 ? slow : 1);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, rope->width - 1);
    float width = (float)(high == low ? 0.001 : high - low);
    for (uint32_t i = 0; i < rope->table->pairs; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)low) / width, 0), 1);
        float stretched = 1 / ((float)factor * period(rope, i));
        rope->table->frequencies[i] = stretched * (1 - kept) + rope->table->frequencies[i] * kept;
    }
    extend_context(model, rope->original_positions * factor);
    return true;
}

static bool divide_by_factors(const struct rope *rope, const char *key, struct rope_table *table,
                              struct error *err)
{
    const json_t *factors = json_field(rope->parameters, key);
    for (uint32_t i = 0; i < table->pairs; i++) {
        double factor = 0;
        if (json_array_size(factors) != table->pairs ||
            !json_as_number(json_array_get(factors, i), &factor) ||
            !(factor >= 1e-6 && factor <= 1e6))
            return fail(err, ERR_INVALID, "%s must list %u positive numbers", key, table->pairs);
        table->frequencies[i] = 1 / ((float)factor * period(rope, i));
    }
    return true;
}

/* The first table is for sequences within the original context, and the second for longer ones. */
static bool scale_longrope(const struct rope *rope, struct model_config *model, struct error *err)
{
    double original = rope->original_positions;
    double factor = rope->factor > 0 ? rope->factor : model->max_positions / original;
    double scale = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(fmax(original, 2)));
    if (!json_read_number(rope->parameters, "attention_factor", 1e-3, 1e3, &scale, err))
        return false;
    rope->table->scale = (float)scale;
    model->ropes[1] = *rope->table;
    model->short_context = rope->original_positions;
    return divide_by_factors(rope, "short_factor", rope->table, err) &&
           divide_by_factors(rope, "long_factor", &model->ropes[1], err);
}

/* Frequencies are spaced as for the whole head, and only the first pairs turn. */
static bool scale_proportional(const struct rope *rope, struct model_config *model,
                               struct error *err)
{
    (void)model;
    double share = 1;
    if (!json_read_number(rope->parameters, "partial_rotary_factor", 0, 1, &share, err))
        return false;
    uint32_t turning = (uint32_t)(share * rope->width / 2);
    float factor = rope->factor > 0 ? (float)rope->factor : 1;
    for (uint32_t i = 0; i < rope->table->pairs; i++)
        rope->table->frequencies[i] = i < turning ? rope->table->frequencies[i] / factor : 0;
    return true;
}

static const struct {
    const char *name;
    bool (*scale)(const struct rope *rope, struct model_config *model, struct error *err);
} kinds[] = {
    // clang-format off
    {"default", NULL},
    {"mrope", NULL}, /* its three axes are equal for text */
    {"linear", scale_linear},
    {"llama3", scale_llama3},
    {"yarn", scale_yarn},
    {"longrope", scale_longrope},
    {"proportional", scale_proportional},
    // clang-format on
};

/* Where one table's settings may stand. Each object may be NULL, and the later ones win. */
struct rope_keys {
    const json_t *config;
    const char *theta_key; /* in the config */
    double theta;          /* the default */
    const json_t *stored;
    const json_t *override;
    uint32_t head_dim;
};

static bool read_width(struct rope_keys keys, const struct family *family, uint32_t *width,
                       struct error *err)
{
    const json_t *objects[] = {keys.config, keys.stored, keys.override};
    double share = family->partial_rope > 0 ? family->partial_rope : 1;
    for (size_t i = 0; i < COUNT_OF(objects); i++)
        if (!json_read_number(objects[i], "partial_rotary_factor", 0, 1, &share, err))
            return false;
    if (share != 1 && family->partial_rope == 0)
        return fail(err, ERR_UNSUPPORTED,
                    "partial_rotary_factor is %g, and this family rotates whole heads only", share);
    *width = (uint32_t)(keys.head_dim * share);
    return (*width > 0 && *width % 2 == 0) ||
           fail(err, ERR_UNSUPPORTED,
                "partial_rotary_factor leaves %u elements of a head to rotate; it must be an even "
                "number above 0",
                *width);
}

static bool read_original_positions(const json_t *object, struct rope *rope, struct error *err)
{
    return json_read_count(object, "original_max_position_embeddings", 1, MAX_POSITIONS,
                           &rope->original_positions, err);
}

static bool read_numbers(struct rope_keys keys, const struct family *family, struct rope *rope,
                         struct error *err)
{
    const char *const names[] = {keys.theta_key, "rope_theta", "rope_theta"};
    const json_t *objects[] = {keys.config, keys.stored, keys.override};
    for (size_t i = 0; i < COUNT_OF(objects); i++)
        if (!json_read_number(objects[i], names[i], 1.001, 1e15, &rope->theta, err))
            return false;
    if (!read_original_positions(rope->parameters, rope, err))
        return false;
    if (family->original_positions)
        rope->original_positions = family->original_positions;
    return read_original_positions(keys.config, rope, err) &&
           json_read_number(rope->parameters, "factor", 1e-3, 1e6, &rope->factor, err);
}

static bool read_kind(const json_t *parameters, const char **kind, struct error *err)
{
    if (!json_read_string(parameters, "type", kind, err) ||
        !json_read_string(parameters, "rope_type", kind, err))
        return false;
    /* The first releases of Phi-3 have these two names for it. */
    if (*kind && json_field(parameters, "long_factor") &&
        (strcmp(*kind, "su") == 0 || strcmp(*kind, "yarn") == 0))
        *kind = "longrope";
    return true;
}

static bool read_table(struct rope_keys keys, const struct family *family, uint32_t index,
                       struct model_config *model, struct error *err)
{
    struct rope rope = {.parameters = keys.override ? keys.override : keys.stored,
                        .theta = keys.theta,
                        .original_positions = model->max_positions,
                        .table = &model->ropes[index]};
    const char *kind = NULL;
    if (!read_numbers(keys, family, &rope, err) || !read_kind(rope.parameters, &kind, err))
        return false;
    rope.width = keys.head_dim;
    if (!(kind && strcmp(kind, "proportional") == 0) && !read_width(keys, family, &rope.width, err))
        return false;
    if (!kind && keys.override && rope.factor > 0)
        return fail(err, ERR_INVALID, "a factor needs a rope_type: linear, llama3 or yarn");

    rope.table->pairs = rope.width / 2;
    rope.table->scale = 1;
    for (uint32_t i = 0; i < rope.table->pairs; i++)
        rope.table->frequencies[i] = 1 / period(&rope, i);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(kind ? kind : "default", kinds[i].name) == 0)
            return !kinds[i].scale || kinds[i].scale(&rope, model, err);
    return fail(err, ERR_UNSUPPORTED,
                "rope_type '%s' is not supported; choose default, linear, llama3 or yarn with "
                "--rope-scaling",
                kind);
}

bool rope_find_parameters(const json_t *config, const json_t **out, struct error *err)
{
    static const char *const keys[] = {"rope_parameters", "rope_scaling"}; /* the last one wins */
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = json_field(config, keys[i]);
        if (value && !json_is_object(value))
            return fail(err, ERR_INVALID, "%s must be an object", keys[i]);
        if (json_object_size(value) > 0)
            *out = value;
    }
    return true;
}

static bool is_by_layer_type(const json_t *parameters)
{
    return json_field(parameters, "full_attention") || json_field(parameters, "sliding_attention");
}

/* Gemma's way. Sliding layers take the second table, and rope_scaling amends only the first. Its
 * max_position_embeddings already counts the scaling. */
static bool read_by_layer_type(struct rope_keys full, const struct family *family,
                               struct model_config *model, struct error *err)
{
    const json_t *types = json_field(full.config, "rope_parameters");
    json_t *scaling = json_field(full.config, "rope_scaling"), *amended = json_object();
    if ((json_object_size(types) && !is_by_layer_type(types)) || is_by_layer_type(scaling)) {
        json_decref(amended);
        return fail(err, ERR_INVALID,
                    "rope_parameters, and not rope_scaling, must hold full_attention and "
                    "sliding_attention");
    }
    json_object_update(amended, json_field(types, "full_attention"));
    json_object_update(amended, scaling);
    full.stored = amended;
    struct rope_keys sliding = {full.config, "rope_local_base_freq", family->sliding_rope_theta,
                                .stored = json_field(types, "sliding_attention"),
                                .head_dim = full.head_dim};
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        const struct attention_params *own = &model->layers[layer].attention;
        (own->window ? &sliding : &full)->head_dim = own->head_dim;
    }
    uint32_t positions = model->max_positions;
    bool ok = read_table(sliding, family, 1, model, err);
    model->max_positions = positions;
    ok = ok && read_table(full, family, 0, model, err);
    json_decref(amended);
    if (!full.override)
        model->max_positions = positions;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->layers[layer].attention.rope = model->layers[layer].attention.window > 0;
    return ok && (!model->short_context ||
                  fail(err, ERR_UNSUPPORTED,
                       "rope_type 'longrope' is not supported where RoPE differs by layer type"));
}

bool rope_read(const json_t *config, const json_t *override, const struct family *family,
               struct model_config *model, struct error *err)
{
    struct rope_keys keys = {config, "rope_theta", family->rope_theta, .override = override,
                             .head_dim = model->shape.head_dim};
    if (!rope_find_parameters(config, &keys.stored, err))
        return false;
    if (family->sliding_rope_theta > 0)
        return read_by_layer_type(keys, family, model, err);
    if (is_by_layer_type(keys.stored))
        return fail(err, ERR_UNSUPPORTED,
                    "rope_parameters differ by layer type, and this family has one set");
    return read_table(keys, family, 0, model, err);
}
