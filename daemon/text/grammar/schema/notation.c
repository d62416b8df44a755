/* notation.c - the types of values, and of a schema's members. */
#include <math.h>

#include "base/memory.h"
#include "text/grammar/schema/parts.h"
#include "text/tokenizer/config.h"

/* Replies are parsed on the event loop, so what is past these counts as allowing any type. */
#define MAX_VISITS 200
#define MAX_LISTED 1000
#define MAX_REFERENCE_BYTES 1000

unsigned value_type_of(const json_t *value)
{
    if (json_wide_number(value))
        return json_wide_integer(value) ? TYPE_INTEGER : 0;
    if (json_is_number(value))
        return exact_number(value) == floorl(exact_number(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    return json_is_string(value)    ? TYPE_STRING
           : json_is_array(value)   ? TYPE_ARRAY
           : json_is_object(value)  ? TYPE_OBJECT
           : json_is_boolean(value) ? TYPE_BOOLEAN
                                    : TYPE_NULL;
}

struct walk {
    const json_t *root;
    const struct span *key;
    unsigned visits;
};

static unsigned union_of(const json_t *list, unsigned (*types_of_item)(const json_t *))
{
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(list) && json_array_size(list) <= MAX_LISTED; i++)
        types |= types_of_item(json_array_get(list, i));
    return types ? types : TYPE_ANY;
}

static unsigned own_types(const json_t *schema)
{
    const json_t *type = json_field(schema, "type"), *only = json_object_get(schema, "const");
    unsigned named = json_is_string(type) ? type_named(type) : union_of(type, type_named);
    return (named ? named : TYPE_ANY) & union_of(json_field(schema, "enum"), value_type_of) &
           (only ? value_type_of(only) : TYPE_ANY);
}

static const json_t *member_schema(const json_t *schema, const struct span *key)
{
    const json_t *properties = json_field(schema, "properties");
    const json_t *own = key ? json_object_getn(properties, key->data, key->length) : NULL;
    if (own || json_field(schema, "patternProperties"))
        return own;
    return json_field(schema, "additionalProperties");
}

/* The types of the schema's value or, with `of_member`, of that value's member. */
static unsigned types_of(struct walk *walk, const json_t *schema, bool of_member)
{
    if (!schema || ++walk->visits > MAX_VISITS)
        return TYPE_ANY;
    if (!json_is_object(schema))
        return json_is_false(schema) ? 0 : TYPE_ANY;
    unsigned types =
        of_member ? types_of(walk, member_schema(schema, walk->key), false) : own_types(schema);
    const json_t *reference = json_field(schema, "$ref");
    if (json_string_length(reference) <= MAX_REFERENCE_BYTES)
        types &= types_of(walk, schema_resolve(walk->root, reference), of_member);
    const json_t *all = json_field(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all) && walk->visits <= MAX_VISITS; i++)
        types &= types_of(walk, json_array_get(all, i), of_member);

    const json_t *unions[] = {json_field(schema, "anyOf"), json_field(schema, "oneOf")};
    for (size_t u = 0; u < COUNT_OF(unions); u++) {
        unsigned any = json_array_size(unions[u]) ? 0 : TYPE_ANY;
        for (size_t i = 0; i < json_array_size(unions[u]) && any != TYPE_ANY; i++)
            any |= types_of(walk, json_array_get(unions[u], i), of_member);
        types &= any;
    }
    return types;
}

unsigned schema_member_types(const json_t *schema, const struct span *key)
{
    unsigned types = types_of(&(struct walk){.root = schema, .key = key}, schema, true);
    return types ? types : TYPE_ANY;
}
