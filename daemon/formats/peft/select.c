#include "formats/peft/select.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "formats/peft/python_regex.h"
#include "model/config/config.h"
#include "model/module_path.h"
#include "model/shard.h"

/* Each entry is tried on every module. Where a module's whole path may stand for it, such entries
 * are looked up instead and don't count: a mixture may have more modules than this. */
#define MAX_LIST_ENTRIES 8192

/* A rank and an alpha for each projection of 126 layers, by its whole path, take a quarter of it.
 */
#define MAX_REGEX_STEPS (1 << 30)

struct selector {
    const struct peft_config *config;
    const struct model_config *model;
    struct peft_selection *modules;
    uint32_t count;
    bool *marks;        /* for each module, whether the rule at hand matches it */
    int64_t steps_left; /* for all regular expressions */
};

static const struct module_spec *spec_of(const struct selector *selector, uint32_t module)
{
    return &selector->model->specs[selector->modules[module].info.spec];
}

static void clear_marks(struct selector *selector)
{
    memset(selector->marks, 0, selector->count * sizeof *selector->marks);
}

static const char *pattern_path(const struct peft_selection *module)
{
    return module->fused ? module->parameter.text : module->name.text;
}

/* Marks the modules whose whole path matches `pattern` between the two fixed parts. */
static bool mark_regex(struct selector *selector, const char *before, const char *pattern,
                       const char *after, struct error *err)
{
    char *whole = xasprintf("%s%s%s", before, pattern, after);
    struct python_regex *regex = python_regex_compile(whole, err);
    bool ok = regex;
    for (uint32_t i = 0; ok && i < selector->count; i++)
        if (selector->modules[i].info.kind != MODULE_ABSENT && !selector->marks[i])
            ok = python_regex_match(regex, pattern_path(&selector->modules[i]),
                                    &selector->steps_left, &selector->marks[i], err);
    python_regex_free(regex);
    free(whole);
    return ok;
}

static bool path_ends_in(const char *path, const char *name)
{
    size_t start = strlen(path) - strlen(name);
    return text_ends_with(path, name) && (start == 0 || path[start - 1] == '.');
}

static void mark_name(struct selector *selector, const char *name)
{
    for (uint32_t i = 0; i < selector->count; i++)
        if (selector->modules[i].info.kind != MODULE_ABSENT &&
            path_ends_in(selector->modules[i].name.text, name))
            selector->marks[i] = true;
}

/* Where PEFT takes a list or a single item. NULL past the end. */
static const json_t *item_at(const json_t *value, size_t index)
{
    if (json_is_array(value))
        return json_array_get(value, index);
    return index == 0 ? value : NULL;
}

static const char *string_at(const json_t *value, size_t index)
{
    return json_string_value(item_at(value, index));
}

static bool check_length(size_t entries, struct error *err)
{
    return entries <= MAX_LIST_ENTRIES ||
           fail(err, ERR_TOO_LARGE, "it has more than %d entries", MAX_LIST_ENTRIES);
}

static bool are_strings(const json_t *value, struct error *err)
{
    for (size_t i = 0; item_at(value, i); i++)
        if (!string_at(value, i) ||
            strlen(string_at(value, i)) != json_string_length(item_at(value, i)))
            return fail(err, ERR_INVALID, "it must be a string or a list of strings");
    return true;
}

static bool check_strings(const json_t *value, struct error *err)
{
    return check_length(json_array_size(value), err) && are_strings(value, err);
}

/* A string is a regular expression; a list holds literal ends of paths. */
static bool mark_regex_or_names(struct selector *selector, const json_t *value, struct error *err)
{
    if (!are_strings(value, err))
        return false;
    if (json_is_string(value))
        return mark_regex(selector, "", json_string_value(value), "", err);
    for (size_t i = 0, tried = 0; string_at(value, i); i++) {
        uint32_t module = 0;
        if (module_path_is(selector->model, string_at(value, i), &module))
            selector->marks[module] = true;
        else if (check_length(++tried, err))
            mark_name(selector, string_at(value, i));
        else
            return false;
    }
    return true;
}

/* ---- One function for each key, which gets its value or NULL. They run in the table's order. */

static bool select_targets(struct selector *selector, const json_t *value, struct error *err)
{
    if (!value) {
        for (uint32_t i = 0; i < selector->count; i++)
            selector->marks[i] = spec_of(selector, i)->default_target;
    } else if (json_is_string(value) && strcasecmp(json_string_value(value), "all-linear") == 0) {
        for (uint32_t i = MODULE_FIRST_LAYER; i < selector->count; i++)
            selector->marks[i] = selector->modules[i].info.kind == MODULE_LINEAR;
    } else if (!mark_regex_or_names(selector, value, err)) {
        return false;
    }
    for (uint32_t i = 0; i < selector->count; i++)
        selector->modules[i].targeted = selector->marks[i];
    return true;
}

static void mark_targeted_by_whole_path(struct selector *selector)
{
    const json_t *targets = json_field(selector->config->root, "target_modules");
    uint32_t module = 0;
    for (size_t i = 0; string_at(targets, i); i++)
        if (module_path_is(selector->model, string_at(targets, i), &module))
            selector->marks[module] = true;
}

/* Marks the modules in whose path PEFT finds a layer's number. */
static bool mark_numbered(struct selector *selector, struct error *err)
{
    const json_t *patterns = json_field(selector->config->root, "layers_pattern");
    if (json_string_length(patterns) + json_array_size(patterns) == 0) {
        for (uint32_t i = MODULE_FIRST_LAYER; i < selector->count; i++)
            selector->marks[i] = true;
        return true;
    }
    bool ok = check_strings(patterns, err);
    for (size_t i = 0; ok && string_at(patterns, i); i++)
        ok = mark_regex(selector, "(?:^|.*?\\.)", string_at(patterns, i), "\\.\\d+\\..*", err);
    return ok || fail_context(err, "layers_pattern");
}

static bool select_layers(struct selector *selector, const json_t *value, struct error *err)
{
    if (!item_at(value, 0))
        return true;
    if (json_is_string(json_field(selector->config->root, "target_modules")))
        return fail(err, ERR_INVALID, "PEFT forbids it when target_modules is a string");
    if (!check_length(json_array_size(value), err))
        return false;
    bool listed[MAX_LAYERS] = {0};
    for (size_t i = 0; item_at(value, i); i++) {
        int64_t layer = 0;
        if (!json_as_integer(item_at(value, i), &layer))
            return fail(err, ERR_INVALID, "it must be an integer or a list of integers");
        if (layer >= 0 && layer < MAX_LAYERS)
            listed[layer] = true;
    }
    if (!mark_numbered(selector, err))
        return false;
    for (uint32_t i = 0; i < selector->count; i++)
        selector->marks[i] &=
            strchr(spec_of(selector, i)->path, '#') && listed[selector->modules[i].info.layer];
    mark_targeted_by_whole_path(selector);
    for (uint32_t i = 0; i < selector->count; i++)
        selector->modules[i].targeted &= selector->marks[i];
    return true;
}

static bool select_saved(struct selector *selector, const json_t *value, struct error *err)
{
    bool ok = check_strings(value, err);
    for (size_t i = 0; ok && string_at(value, i); i++)
        ok = mark_regex(selector, "(^|.*\\.)", string_at(value, i), "($|\\..*)", err);
    for (uint32_t i = 0; i < selector->count; i++) {
        selector->modules[i].saved = selector->marks[i];
        selector->modules[i].targeted &= !selector->marks[i];
    }
    return ok;
}

/* PEFT has these two names for every family, and tries a regular expression on them, not on the
 * paths. */
static bool targets_an_embedding(struct selector *selector, bool *found, struct error *err)
{
    const json_t *targets = json_field(selector->config->root, "target_modules");
    static const char *const names[] = {"embed_tokens", "lm_head"};
    struct python_regex *regex = NULL;
    bool ok =
        !json_is_string(targets) || (regex = python_regex_compile(string_at(targets, 0), err));
    for (size_t n = 0; ok && !*found && n < COUNT_OF(names); n++) {
        if (regex)
            ok = python_regex_match(regex, names[n], &selector->steps_left, found, err);
        for (size_t i = 0; i < json_array_size(targets); i++)
            *found |= path_ends_in(string_at(targets, i), names[n]);
    }
    python_regex_free(regex);
    return ok;
}

/* What is done to one of a tied pair is done to both. */
static bool select_tied(struct selector *selector, const json_t *value, struct error *err)
{
    (void)value;
    if (!selector->config->keep_tied || !selector->model->tied_head)
        return true;
    struct peft_selection *table = &selector->modules[MODULE_EMBEDDING];
    struct peft_selection *head = &selector->modules[MODULE_HEAD];
    bool saved = table->saved || head->saved, targeted = false;
    if (!saved && !targets_an_embedding(selector, &targeted, err))
        return false;
    if (saved || targeted) {
        table->saved = head->saved = saved;
        table->targeted = head->targeted = targeted;
    }
    return true;
}

static bool select_excluded(struct selector *selector, const json_t *value, struct error *err)
{
    if (!mark_regex_or_names(selector, value, err))
        return false;
    for (uint32_t i = 0; i < selector->count; i++)
        selector->modules[i].targeted &= !selector->marks[i];
    return true;
}

/* No other key narrows this one. */
static bool select_parameters(struct selector *selector, const json_t *value, struct error *err)
{
    if (!check_strings(value, err))
        return false;
    for (uint32_t i = 0; value && i < selector->count; i++) {
        char source[MODULE_PATH_BYTES];
        model_spell_path(spec_of(selector, i)->source, &selector->modules[i].info, source);
        selector->modules[i].parameter = module_name(selector->config->prefix, source);
    }
    for (size_t n = 0; string_at(value, n); n++) {
        bool found = false;
        for (uint32_t i = MODULE_FIRST_LAYER; i < selector->count; i++) {
            struct peft_selection *module = &selector->modules[i];
            if (*module->parameter.text &&
                path_ends_in(module->parameter.text, string_at(value, n)))
                found = module->targeted = module->fused = true;
        }
        if (!found)
            return fail(
                err, ERR_UNSUPPORTED,
                "it names %.100s, and lorad adapts only the router and the experts of a "
                "mixture this way: serve the base that the adapter was trained on, or merge "
                "the adapter into it with PEFT's merge_and_unload",
                string_at(value, n));
    }
    return true;
}

/* Takes one key's value for a module that it matches. The first key to match sets the value. */
typedef bool pattern_reader(const json_t *patterns, const char *key, bool is_first,
                            struct peft_selection *module, struct error *err);

/* Marks the modules that a key matches, and narrows *range to where they may be. */
static bool mark_pattern(struct selector *selector, const char *key, size_t *tried,
                         struct range *range, struct error *err)
{
    uint32_t module = 0;
    if (module_path_is(selector->model, key, &module)) {
        *range = (struct range){module, 1};
        selector->marks[module] = !selector->modules[module].fused;
        return true;
    }
    clear_marks(selector);
    return check_length(++*tried, err) && mark_regex(selector, "(.*\\.)?(", key, ")", err);
}

static bool apply_patterns(struct selector *selector, const json_t *patterns, pattern_reader *read,
                           struct error *err)
{
    if (patterns && !json_is_object(patterns))
        return fail(err, ERR_INVALID, "it must be an object");
    bool *settled = xcalloc(selector->count, sizeof *settled);
    bool ok = true;
    size_t tried = 0;
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach ((json_t *)patterns, key, value) {
        struct range range = {0, selector->count};
        ok = (json_is_number(value) || fail(err, ERR_INVALID, "%s must be a number", key)) &&
             mark_pattern(selector, key, &tried, &range, err);
        for (uint32_t i = range.first; ok && i < range.first + range.count; i++) {
            if (selector->marks[i] && selector->modules[i].targeted)
                ok = read(patterns, key, !settled[i], &selector->modules[i], err);
            settled[i] |= selector->marks[i];
        }
        if (!ok)
            break;
    }
    free(settled);
    return ok;
}

static bool read_rank(const json_t *patterns, const char *key, bool is_first,
                      struct peft_selection *module, struct error *err)
{
    uint32_t rank = 0;
    if (!json_read_count(patterns, key, 1, MAX_RANK, &rank, err))
        return false;
    module->pattern_ranks[rank] = true;
    if (is_first)
        module->rank = rank;
    return true;
}

static bool read_alpha(const json_t *patterns, const char *key, bool is_first,
                       struct peft_selection *module, struct error *err)
{
    return !is_first ||
           json_read_number(patterns, key, -PEFT_MAX_ALPHA, PEFT_MAX_ALPHA, &module->alpha, err);
}

static bool select_ranks(struct selector *selector, const json_t *value, struct error *err)
{
    return apply_patterns(selector, value, read_rank, err);
}

static bool select_alphas(struct selector *selector, const json_t *value, struct error *err)
{
    return apply_patterns(selector, value, read_alpha, err);
}

static bool set_tokens(struct selector *selector, const char *name, const json_t *tokens,
                       struct error *err)
{
    bool valid = json_is_array(tokens);
    for (size_t i = 0; valid && i < json_array_size(tokens); i++) {
        int64_t token = 0;
        valid =
            json_as_integer(json_array_get(tokens, i), &token) && token >= 0 && token < MAX_VOCAB;
    }
    if (!valid)
        return fail(err, ERR_INVALID, "it must hold lists of token ids, from 0 to %u",
                    MAX_VOCAB - 1);
    uint32_t module = path_ends_in(selector->modules[MODULE_HEAD].name.text, name)
                          ? MODULE_HEAD
                          : MODULE_EMBEDDING;
    if (!path_ends_in(selector->modules[module].name.text, name))
        return fail(err, ERR_UNSUPPORTED,
                    "it names %s, and lorad replaces rows of embed_tokens and lm_head only", name);
    selector->modules[module].trained_tokens = json_array_size(tokens) ? tokens : NULL;
    return true;
}

static bool select_tokens(struct selector *selector, const json_t *value, struct error *err)
{
    if (!json_is_object(value))
        return !value ||
               set_tokens(selector, selector->modules[MODULE_EMBEDDING].name.text, value, err);
    const char *name = NULL;
    const json_t *tokens = NULL;
    json_object_foreach ((json_t *)value, name, tokens) {
        if (!set_tokens(selector, name, tokens, err))
            return false;
    }
    return true;
}

static const struct {
    const char *key;
    bool (*apply)(struct selector *selector, const json_t *value, struct error *err);
} rules[] = {
    {"target_modules", select_targets},
    {"layers_to_transform", select_layers},
    {"modules_to_save", select_saved},
    {"exclude_modules", select_excluded},
    {"ensure_weight_tying", select_tied},
    {"target_parameters", select_parameters},
    {"rank_pattern", select_ranks},
    {"alpha_pattern", select_alphas},
    {"trainable_token_indices", select_tokens},
};

bool peft_select(const struct peft_config *config, const struct model_config *model,
                 struct peft_selection *out, struct error *err)
{
    uint32_t count = module_count(&model->shape);
    struct selector selector = {config,         model, out, count, xcalloc(count, sizeof(bool)),
                                MAX_REGEX_STEPS};
    for (uint32_t i = 0; i < count; i++) {
        out[i] = (struct peft_selection){
            .info = model_module(model, i), .rank = config->rank, .alpha = config->alpha};
        out[i].name = module_name(config->prefix, out[i].info.path);
    }
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(rules); i++) {
        clear_marks(&selector);
        ok = rules[i].apply(&selector, json_field(config->root, rules[i].key), err) ||
             fail_context(err, PEFT_CONFIG_FILE ": %s", rules[i].key);
    }
    for (uint32_t i = 0; i < count; i++) {
        if (!spec_is_part(spec_of(&selector, i)) || !spec_of(&selector, i)->first_row)
            continue;
        struct module_info info = out[i].info;
        out[i] = out[i - 1];
        out[i].info = info;
        out[i].targeted &= config->parts_apart;
        out[i].saved = false;
    }
    free(selector.marks);
    return ok;
}
