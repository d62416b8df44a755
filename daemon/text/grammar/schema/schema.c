/* schema.c - turns a demand into a rule: by its alternatives, its listed values, or its types. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/grammar/automaton/automaton.h"
#include "text/grammar/schema/parts.h"
#include "text/tokenizer/config.h"

#define MAX_DEPTH 200
#define MAX_INDENT 40

/* ---- enum and const */

static bool are_equal(const json_t *a, const json_t *b)
{
    return is_number(a) && is_number(b) ? compare_numbers(a, b) == 0 : json_equal(a, b);
}

/* Whether each const and enum has the value. `source` is the one that it came from. */
static bool is_listed_by_all(struct compiler *compiler, const struct demand *demand,
                             const json_t *source, const json_t *value)
{
    for (uint32_t part = 0; part < demand->count; part++) {
        const json_t *only = json_object_get(demand->parts[part], "const");
        const json_t *list = json_field(demand->parts[part], "enum");
        bool found = !list || list == source;
        for (size_t i = 0; !found && i < json_array_size(list) && compiler_spend(compiler, 1); i++)
            found = are_equal(json_array_get(list, i), value);
        if (!found || (only && !are_equal(only, value)))
            return false;
    }
    return true;
}

/* Fifteen digits show 0.1 as it was written, but some reals need seventeen. The caller frees it. */
static struct span spell(const json_t *value)
{
    struct buffer text = {0};
    struct error ignored;
    json_append(&text, value);
    json_t *read_back = json_parse_exact(text.data, text.length, "a value", &ignored);
    if (!json_equal(read_back, value)) {
        buffer_truncate(&text, 0);
        json_append_in_full(&text, value);
    }
    json_decref(read_back);
    return span_of(buffer_take(&text));
}

/* The same in a notation, which changes only how a string by itself is written. The data is NULL
 * for a value that it has no way to write. */
static struct span spell_in(enum notation notation, const json_t *value)
{
    bool is_raw = notation == NOTATION_GEMMA || notation == NOTATION_XML_TEXT;
    if (!is_raw || !json_is_string(value))
        return spell(value);
    const char *quote = notation == NOTATION_GEMMA ? GEMMA_QUOTE : "";
    struct span string = span_of_json(value);
    if (span_find(string, 0, span_of(*quote ? quote : XML_VALUE_END)) != SIZE_MAX ||
        memchr(string.data, 0, string.length))
        return (struct span){0};
    return span_of(xasprintf("%s%s%s", quote, string.data, quote));
}

/* What the other keywords ask of a listed value. */
struct value_filter {
    unsigned types, described;
    const struct demand *demand;
    struct automaton *automaton;
    struct state *strings; /* NULL when no string will do */
};

static bool passes(struct compiler *compiler, const struct value_filter *filter,
                   const json_t *value, struct span text)
{
    unsigned type = value_type_of(value);
    if (!(type & filter->types & filter->described))
        return type & filter->types;
    if (type == TYPE_STRING) {
        const struct state *end = automaton_follow(filter->automaton, filter->strings, text);
        return end && end->complete;
    }
    if (type & TYPE_NUMBER)
        return demand_allows_number(compiler, filter->demand, value, text);
    refuse(compiler, "enum and const can't be combined with keywords for arrays or objects");
    return false;
}

/* `source` is an enum's array if `several`, and else a const's value. */
static const struct rule *listed_rule(struct compiler *compiler, const struct demand *demand,
                                      const json_t *source, bool several)
{
    if (demand->notation == NOTATION_XML)
        refuse(compiler,
               "enum and const are supported on each argument, not on all of them at once");
    struct value_filter filter = {
        .types = demand_types(compiler, demand),
        .described = demand->rough ? 0 : demand_described_types(demand),
        .demand = demand,
        .automaton = automaton_new(compiler->rules),
    };
    const struct rule *strings =
        filter.types & filter.described & TYPE_STRING ? string_rule(compiler, demand) : NULL;
    filter.strings = strings ? automaton_start(filter.automaton, strings) : NULL;

    size_t count = several ? json_array_size(source) : 1, kept = 0;
    struct span *texts = xcalloc(count + 1, sizeof *texts);
    for (size_t i = 0; i < count && compiler_spend(compiler, 1); i++) {
        const json_t *value = several ? json_array_get(source, i) : source;
        struct span text = spell_in(demand->notation, value);
        if (text.data && compiler_spend(compiler, text.length / 4) &&
            is_listed_by_all(compiler, demand, source, value) &&
            passes(compiler, &filter, value, text))
            texts[kept++] = text;
        else
            free((void *)text.data);
    }
    const struct rule *rule = rule_one_of(compiler->rules, texts, kept);
    while (kept > 0)
        free((void *)texts[--kept].data);
    free(texts);
    compiler_spend(compiler, automaton_bytes(filter.automaton) / 128);
    automaton_free(filter.automaton);
    return rule;
}

/* ---- anyOf and oneOf */

static void note_overlaps(struct compiler *compiler, const struct demand *common,
                          const json_t *branches)
{
    compiler_spend(compiler, compiler->path.length / 16);
    const char *path =
        rules_keep(compiler->rules, buffer_text(&compiler->path), compiler->path.length);
    for (size_t a = 0; a < json_array_size(branches); a++)
        for (size_t b = 0; b < a && compiler_spend(compiler, 1); b++) {
            struct demand both = *common;
            both.rough = true;
            both.notation = NOTATION_JSON;
            demand_add(compiler, &both, json_array_get(branches, a));
            demand_add(compiler, &both, json_array_get(branches, b));
            struct overlap overlap = {.rule = demand_rule(compiler, &both), .path = path};
            compiler->overlaps = array_reserve(compiler->overlaps, &compiler->overlap_capacity,
                                               compiler->overlap_count + 1, sizeof overlap);
            compiler->overlaps[compiler->overlap_count++] = overlap;
        }
}

static const struct rule *branches_rule(struct compiler *compiler, const struct demand *demand,
                                        uint32_t part, bool exactly_one)
{
    const json_t *schema = demand->parts[part];
    const json_t *branches = json_field(schema, exactly_one ? "oneOf" : "anyOf");
    struct demand common = *demand;
    *(exactly_one ? &common.one_of_chosen : &common.any_of_chosen) |= 1U << part;

    /* Pydantic needs a union's tag, but leaves it out of `required` when it has a default. */
    json_t *tag = json_field(json_field(schema, "discriminator"), "propertyName");
    if (json_is_string(tag) && !demand->rough)
        demand_add_new(compiler, &common, json_pack("{s:[O]}", "required", tag));
    if (exactly_one && !demand->rough)
        note_overlaps(compiler, &common, branches);

    const struct rule *rule = NULL;
    for (size_t i = 0; i < json_array_size(branches) && !compiler->error.code; i++) {
        struct demand branch = common;
        demand_add(compiler, &branch, json_array_get(branches, i));
        rule = rule_either(compiler->rules, rule, demand_rule(compiler, &branch));
    }
    return rule;
}

/* ---- Types */

static const struct rule *types_rule(struct compiler *compiler, const struct demand *demand)
{
    struct rules *rules = compiler->rules;
    unsigned types = demand_types(compiler, demand), described = demand_described_types(demand);
    if (types == TYPE_ANY && described && !demand->rough)
        /* Without `type`, only the types that other keywords describe are written: `properties`
         * means an object. */
        types = described;

    const struct rule *rule = types & TYPE_NULL ? rule_text(rules, "null") : NULL;
    if (types & TYPE_BOOLEAN)
        rule = rule_either(rules, rule,
                           rule_either(rules, rule_text(rules, "true"), rule_text(rules, "false")));
    if (types & TYPE_NULL && demand->notation != NOTATION_JSON)
        rule = rule_either(rules, rule, rule_text(rules, "None"));
    if (types & TYPE_BOOLEAN && demand->notation == NOTATION_XML_VALUE)
        rule = rule_either(rules, rule,
                           rule_either(rules, rule_text(rules, "True"), rule_text(rules, "False")));
    if (types & TYPE_NUMBER)
        rule = rule_either(rules, rule, numeric_rule(compiler, demand, types & TYPE_FRACTION));
    if (types & TYPE_STRING)
        rule = rule_either(rules, rule, string_rule(compiler, demand));
    if (types & TYPE_ARRAY)
        rule = rule_either(rules, rule, array_rule(compiler, demand));
    if (types & TYPE_OBJECT)
        rule = rule_either(rules, rule, object_rule(compiler, demand));
    return rule;
}

static const struct rule *build_rule(struct compiler *compiler, const struct demand *demand)
{
    for (uint32_t i = 0; i < demand->count; i++) {
        if (json_field(demand->parts[i], "anyOf") && !(demand->any_of_chosen >> i & 1))
            return branches_rule(compiler, demand, i, false);
        if (json_field(demand->parts[i], "oneOf") && !(demand->one_of_chosen >> i & 1))
            return branches_rule(compiler, demand, i, true);
    }
    for (uint32_t i = 0; i < demand->count; i++) {
        if (json_object_get(demand->parts[i], "const"))
            return listed_rule(compiler, demand, json_object_get(demand->parts[i], "const"), false);
        if (json_field(demand->parts[i], "enum"))
            return listed_rule(compiler, demand, json_field(demand->parts[i], "enum"), true);
    }
    return types_rule(compiler, demand);
}

/* ---- Each demand once, which also closes recursion */

struct compiled {
    struct demand demand;
    const struct rule *rule;
};

const struct rule *demand_rule(struct compiler *compiler, const struct demand *demand)
{
    if (compiler->depth == MAX_DEPTH)
        refuse(compiler, "the schema is nested more than %d deep", MAX_DEPTH);
    if (!compiler_spend(compiler, 1) || demand->impossible)
        return NULL;
    size_t key_bytes = offsetof(struct demand, parts) + demand->count * sizeof *demand->parts;
    struct compiled *compiled = table_get(&compiler->compiled, demand, key_bytes);
    if (compiled)
        return compiled->rule;

    struct rule *alias = rule_alias(compiler->rules);
    if (!compiler_spend(compiler, 8 + 4 * demand->count))
        return NULL;
    compiled = xmemdup(&(struct compiled){*demand, alias}, sizeof *compiled);
    table_put(&compiler->compiled, &compiled->demand, key_bytes, compiled);
    compiler->depth++;
    compiled->rule = alias->first = build_rule(compiler, demand);
    compiler->depth--;
    return compiled->rule;
}

/* None, one space, or a new line and its indent: what JSON writers produce. */
static const struct rule *space_rule(struct rules *rules)
{
    const struct rule *blank = rule_either(rules, rule_text(rules, " "), rule_text(rules, "\t"));
    const struct rule *line =
        rule_then(rules, rule_text(rules, "\n"), rule_repeat(rules, blank, 0, MAX_INDENT));
    return rule_optional(rules, rule_either(rules, rule_text(rules, " "), line));
}

static void check_result(struct compiler *compiler, const struct rule *rule)
{
    if (!compiler_spend(compiler, 0))
        return;
    if (!rules_settle(compiler->rules))
        refuse(compiler, "the schema is too complex; make it smaller, or less recursive");
    for (size_t i = 0; i < compiler->overlap_count && !compiler->error.code; i++) {
        const struct overlap *overlap = &compiler->overlaps[i];
        if (!overlap->rule || !overlap->rule->possible)
            continue;
        buffer_append_text(&compiler->path, overlap->path);
        refuse(compiler, "oneOf is supported only when its branches differ in type, range or a "
                         "required constant; use anyOf");
    }
    if (!rule && compiler->unsatisfied)
        buffer_append_text(&compiler->path, compiler->unsatisfied);
    if (!rule || !rule->possible)
        refuse(compiler, "no value satisfies the schema");
}

bool schema_compile(struct rules *rules, const json_t *schema, enum notation notation,
                    int64_t *work_left, const struct rule **out, struct error *err)
{
    struct compiler compiler = {.rules = rules,
                                .root = schema,
                                .work_left = work_left,
                                .made_up = json_object(),
                                .space = space_rule(rules)};
    struct demand demand = {.notation = notation};
    demand_add(&compiler, &demand, schema);
    *out = demand_rule(&compiler, &demand);
    check_result(&compiler, *out);

    size_t cursor = 0;
    for (void *compiled; (compiled = table_next(&compiler.compiled, &cursor));)
        free(compiled);
    table_free(&compiler.compiled);
    table_free(&compiler.machines);
    buffer_free(&compiler.path);
    free(compiler.unsatisfied);
    free(compiler.overlaps);
    json_decref(compiler.made_up);
    if (compiler.error.code)
        *err = compiler.error;
    return !compiler.error.code;
}
