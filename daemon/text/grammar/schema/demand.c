/* demand.c - checks a schema's keywords, and gathers what they ask of one value. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/grammar/schema/parts.h"

#define MAX_PATH_BYTES 200

enum form {
    FORM_REFUSED,
    FORM_SWITCH,
    FORM_COUNT,
    FORM_NUMBER,
    FORM_STRING,
    FORM_ARRAY,
    FORM_OBJECT,
    FORM_OTHER, /* checked where it is read */
};

/* Any other keyword is an annotation, as the standard has it. */
static const struct keyword {
    const char *name;
    enum form form;
    unsigned describes;
    const char *harmless; /* as JSON: the value of a refused one that asks for nothing */
} keywords[] = {
    {"$ref", FORM_STRING, 0, NULL},
    {"enum", FORM_ARRAY, 0, NULL},
    {"allOf", FORM_ARRAY, 0, NULL},
    {"anyOf", FORM_ARRAY, 0, NULL},
    {"oneOf", FORM_ARRAY, 0, NULL},
    {"minimum", FORM_NUMBER, TYPE_NUMBER, NULL},
    {"maximum", FORM_NUMBER, TYPE_NUMBER, NULL},
    {"exclusiveMinimum", FORM_NUMBER, TYPE_NUMBER, NULL},
    {"exclusiveMaximum", FORM_NUMBER, TYPE_NUMBER, NULL},
    {"minLength", FORM_COUNT, TYPE_STRING, NULL},
    {"maxLength", FORM_COUNT, TYPE_STRING, NULL},
    {"pattern", FORM_STRING, TYPE_STRING, NULL},
    {"format", FORM_STRING, TYPE_STRING, NULL},
    {"items", FORM_OTHER, TYPE_ARRAY, NULL},
    {"prefixItems", FORM_ARRAY, TYPE_ARRAY, NULL},
    {"minItems", FORM_COUNT, TYPE_ARRAY, NULL},
    {"maxItems", FORM_COUNT, TYPE_ARRAY, NULL},
    {"properties", FORM_OBJECT, TYPE_OBJECT, NULL},
    {"required", FORM_ARRAY, TYPE_OBJECT, NULL},
    {"additionalProperties", FORM_OTHER, TYPE_OBJECT, NULL},
    {"propertyNames", FORM_OTHER, TYPE_OBJECT, NULL},
    {"patternProperties", FORM_OBJECT, TYPE_OBJECT, NULL},
    {"minProperties", FORM_COUNT, TYPE_OBJECT, NULL},
    {"maxProperties", FORM_COUNT, TYPE_OBJECT, NULL},
    {"uniqueItems", FORM_SWITCH, TYPE_ARRAY, NULL},
    {"multipleOf", FORM_NUMBER, TYPE_NUMBER, NULL},
    {.name = "if"},
    {.name = "contains"},
    {.name = "dependencies"},
    {.name = "dependentRequired"},
    {.name = "dependentSchemas"},
    {.name = "unevaluatedItems", .harmless = "true"},
    {.name = "unevaluatedProperties", .harmless = "true"},
    {.name = "$dynamicRef"},
    {.name = "$recursiveRef"},
};

void refuse(struct compiler *compiler, const char *format, ...)
{
    if (compiler->error.code)
        return;
    char message[sizeof compiler->error.message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    error_set(&compiler->error, ERR_INVALID, "", "%s", message);
    if (compiler->path.length > 0)
        error_prefix(&compiler->error, "property '%.*s'", MAX_PATH_BYTES, compiler->path.data);
}

bool compiler_spend(struct compiler *compiler, size_t steps)
{
    *compiler->work_left -= (int64_t)steps;
    if (*compiler->work_left < 0 || rules_are_full(compiler->rules))
        refuse(compiler, "the schema is too complex; make it smaller, or use fewer alternatives");
    return !compiler->error.code;
}

const struct machine *compiler_machine(struct compiler *compiler, const struct rule *const *parts,
                                       size_t count, struct alphabet alphabet)
{
    if (!compiler_spend(compiler, 1))
        return NULL;
    const struct machine *machine =
        machine_new(compiler->rules, parts, count, alphabet, compiler->work_left);
    if (!machine)
        refuse(compiler, "the schema is too complex; use fewer patterns, formats, multiples or "
                         "uniqueItems together");
    return machine;
}

const struct rule *both_rule(struct compiler *compiler, const struct rule *a, const struct rule *b)
{
    const struct machine *machine =
        compiler_machine(compiler, (const struct rule *[]){a, b}, 2, (struct alphabet){0});
    return rule_machine(compiler->rules, machine, 0, UNBOUNDED, compiler->work_left);
}

static bool is_spelled(const json_t *value, const char *spelling)
{
    struct buffer text = {0};
    json_append(&text, value);
    bool equal = strcmp(buffer_text(&text), spelling) == 0;
    buffer_free(&text);
    return equal;
}

/* A count of any size, which is cut to 64 bits. */
static bool as_count(const json_t *value, int64_t *count)
{
    *count = INT64_MAX;
    const char *wide = json_wide_integer(value);
    return wide ? *wide != '-' : json_as_integer(value, count) && *count >= 0;
}

static void check_keyword(struct compiler *compiler, const struct keyword *keyword,
                          const json_t *value)
{
    int64_t count;
    const struct {
        bool met;
        const char *wanted;
    } forms[] = {
        [FORM_SWITCH] = {json_is_boolean(value), "true or false"},
        [FORM_COUNT] = {as_count(value, &count), "a whole number from 0"},
        [FORM_NUMBER] = {is_number(value), "a number"},
        [FORM_STRING] = {json_is_string(value), "a string"},
        [FORM_ARRAY] = {json_is_array(value), "an array"},
        [FORM_OBJECT] = {json_is_object(value), "an object"},
        [FORM_OTHER] = {true, NULL},
    };
    if (keyword->form != FORM_REFUSED && !forms[keyword->form].met)
        refuse(compiler, "%s must be %s", keyword->name, forms[keyword->form].wanted);
    if (keyword->form == FORM_REFUSED &&
        !(keyword->harmless && is_spelled(value, keyword->harmless)))
        refuse(compiler, "the keyword %s is not supported; remove it and check that yourself",
               keyword->name);
}

/* ---- References */

/* Reads a JSON pointer's segment up to the next slash, undoing its escapes and a URI's. */
static const char *read_segment(const char *at, struct buffer *name)
{
    buffer_truncate(name, 0);
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        buffer_append_byte(name, byte);
    }
    return at;
}

const json_t *schema_resolve(const json_t *root, const json_t *reference)
{
    if (!json_is_string(reference))
        return NULL;
    const char *text = json_string_value(reference), *at = text + (*text == '#');
    const json_t *target = *text == '#' ? root : NULL;
    struct buffer name = {0};
    while (target && *at == '/') {
        at = read_segment(at + 1, &name);
        target = json_is_array(target)
                     ? json_array_get(target, strtoul(buffer_text(&name), NULL, 10))
                     : json_object_get(target, buffer_text(&name));
    }
    buffer_free(&name);
    return *at ? NULL : target;
}

static const json_t *resolve(struct compiler *compiler, const json_t *reference)
{
    const json_t *target = schema_resolve(compiler->root, reference);
    if (!target)
        refuse(compiler, "$ref '%.100s' is not a place in this schema, such as #/$defs/Name",
               json_string_value(reference));
    compiler_spend(compiler, json_string_length(reference) / 16);
    return target;
}

/* ---- Demands */

/* `not` may rule out everything, nothing, or some types, which demand_types takes away. */
static void add_negation(struct compiler *compiler, struct demand *demand, const json_t *negated)
{
    bool is_empty = json_is_object(negated) && json_object_size(negated) == 0;
    bool only_types = json_object_size(negated) == 1 && json_field(negated, "type");
    demand->impossible |= is_empty || json_is_true(negated);
    if (negated && !is_empty && !only_types && !json_is_boolean(negated))
        refuse(compiler, "the keyword not is supported only with {} or a type");
}

void demand_add(struct compiler *compiler, struct demand *demand, const json_t *schema)
{
    demand->impossible |= json_is_false(schema);
    if (!compiler_spend(compiler, 1) || !schema || json_is_boolean(schema))
        return;
    for (uint32_t i = 0; i < demand->count; i++)
        if (demand->parts[i] == schema)
            return;
    if (!json_is_object(schema) || json_wide_number(schema))
        refuse(compiler, "a schema must be an object, true or false");
    if (demand->count == MAX_DEMAND_PARTS)
        refuse(compiler, "allOf and $ref put more than %d schemas on one value", MAX_DEMAND_PARTS);
    if (schema != compiler->root && json_is_string(json_object_get(schema, "$id")) &&
        *json_string_value(json_object_get(schema, "$id")) != '#')
        refuse(compiler, "the keyword $id is supported only at the top of a schema");
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_field(schema, keywords[i].name))
            check_keyword(compiler, &keywords[i], json_field(schema, keywords[i].name));
    if (!compiler_spend(compiler, 4))
        return;

    demand->parts[demand->count++] = schema;
    add_negation(compiler, demand, json_field(schema, "not"));
    if (json_field(schema, "$ref"))
        demand_add(compiler, demand, resolve(compiler, json_field(schema, "$ref")));
    const json_t *all = json_field(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        demand_add(compiler, demand, json_array_get(all, i));
}

void demand_add_new(struct compiler *compiler, struct demand *demand, json_t *schema)
{
    /* Equal ones must be one object, or a recursive demand would never be seen twice. */
    struct buffer key = {0};
    json_append(&key, schema);
    if (!json_object_get(compiler->made_up, key.data))
        json_object_set(compiler->made_up, key.data, schema);
    demand_add(compiler, demand, json_object_get(compiler->made_up, key.data));
    json_decref(schema);
    buffer_free(&key);
}

unsigned type_named(const json_t *name)
{
    static const struct {
        const char *name;
        unsigned type;
    } types[] = {
        {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
        {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT},
    };
    for (size_t i = 0; i < COUNT_OF(types) && json_is_string(name); i++)
        if (strcmp(types[i].name, json_string_value(name)) == 0)
            return types[i].type;
    return 0;
}

static unsigned named_type(struct compiler *compiler, const json_t *name)
{
    unsigned type = type_named(name);
    if (!type)
        refuse(compiler, "type must be null, boolean, integer, number, string, array or object");
    return type;
}

static unsigned named_types(struct compiler *compiler, const json_t *schema, unsigned otherwise)
{
    const json_t *type = json_field(schema, "type");
    unsigned named = !type ? otherwise : json_is_array(type) ? 0 : named_type(compiler, type);
    for (size_t i = 0; i < json_array_size(type) && compiler_spend(compiler, 1); i++)
        named |= named_type(compiler, json_array_get(type, i));
    return named;
}

unsigned demand_types(struct compiler *compiler, const struct demand *demand)
{
    unsigned types = TYPE_ANY;
    for (uint32_t i = 0; i < demand->count; i++)
        types &= named_types(compiler, demand->parts[i], TYPE_ANY) &
                 ~named_types(compiler, json_field(demand->parts[i], "not"), 0);
    if ((types & TYPE_NUMBER) == TYPE_FRACTION)
        refuse(compiler, "the keyword not can't take the integers out of the numbers");
    return types;
}

unsigned demand_described_types(const struct demand *demand)
{
    unsigned types = 0;
    for (uint32_t part = 0; part < demand->count; part++)
        for (size_t i = 0; i < COUNT_OF(keywords); i++)
            if (keywords[i].describes && json_field(demand->parts[part], keywords[i].name))
                types |= keywords[i].describes;
    return types;
}

struct count_range demand_counts(const struct demand *demand, const char *minimum,
                                 const char *maximum)
{
    struct count_range range = {0, UNBOUNDED};
    for (uint32_t part = 0; part < demand->count; part++) {
        int64_t count;
        if (as_count(json_field(demand->parts[part], minimum), &count))
            range.fewest = MAX(range.fewest, MIN(count, INT32_MAX));
        if (as_count(json_field(demand->parts[part], maximum), &count))
            range.most = MIN(range.most, count);
    }
    return range;
}
