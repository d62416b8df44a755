/* containers.c - arrays and objects. Both are built from their last item backwards. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/grammar/characters.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema/parts.h"

#define MAX_NAME_BYTES 1024
#define BARE_NAME "[^\\x00-\\x20\"<>:,\\[\\]{}]+"

/* The notation of what a container holds, unless that is an element of XML. */
static enum notation inner_notation(const struct demand *container)
{
    return container->notation == NOTATION_GEMMA ? NOTATION_GEMMA : NOTATION_JSON;
}

static const struct rule *after_comma(struct compiler *compiler, const struct rule *item)
{
    return RULE_SERIES(compiler->rules, rule_text(compiler->rules, ","), compiler->space, item);
}

static const struct rule *enclose(struct compiler *compiler, const char *open,
                                  const struct rule *items, bool may_be_empty, const char *close)
{
    struct rules *rules = compiler->rules;
    const struct rule *inside = rule_then(rules, items, compiler->space);
    return RULE_SERIES(rules, rule_text(rules, open), compiler->space,
                       may_be_empty ? rule_optional(rules, inside) : inside,
                       rule_text(rules, close));
}

/* ---- Arrays */

/* Before draft 2020-12, `items` could be the prefix, and `additionalItems` was then the rest. */
static const json_t *prefix_of(const json_t *schema, const json_t **rest)
{
    const json_t *items = json_field(schema, "items");
    *rest = json_is_array(items) ? json_field(schema, "additionalItems") : items;
    return json_is_array(items) ? items : json_field(schema, "prefixItems");
}

static struct demand item_demand(struct compiler *compiler, const struct demand *array,
                                 size_t index)
{
    struct demand item = {.rough = array->rough, .notation = inner_notation(array)};
    for (uint32_t i = 0; i < array->count; i++) {
        const json_t *rest, *own = json_array_get(prefix_of(array->parts[i], &rest), index);
        demand_add(compiler, &item, own ? own : rest);
    }
    return item;
}

static const struct rule *item_rule(struct compiler *compiler, const struct demand *array,
                                    size_t index)
{
    size_t outer = compiler->path.length;
    buffer_append_text(&compiler->path, "[]");
    struct demand item = item_demand(compiler, array, index);
    const struct rule *rule = demand_rule(compiler, &item);
    buffer_truncate(&compiler->path, outer);
    return rule;
}

static bool is_set(const struct demand *array)
{
    for (uint32_t i = 0; i < array->count && !array->rough; i++)
        if (json_is_true(json_field(array->parts[i], "uniqueItems")))
            return true;
    return false;
}

static const struct rule *set_rule(struct compiler *compiler, const struct demand *array,
                                   struct count_range count)
{
    const json_t *rest;
    for (uint32_t i = 0; i < array->count; i++)
        if (prefix_of(array->parts[i], &rest))
            refuse(compiler, "uniqueItems is not supported beside prefixItems");
    const struct rule *items = set_items_rule(compiler, item_demand(compiler, array, 0), count,
                                              after_comma(compiler, rule_empty()));
    return enclose(compiler, "[", items, count.fewest == 0, "]");
}

const struct rule *array_rule(struct compiler *compiler, const struct demand *demand)
{
    struct rules *rules = compiler->rules;
    struct count_range count = demand_counts(demand, "minItems", "maxItems");
    if (count.fewest > count.most)
        return NULL;
    if (count.most > 1 && is_set(demand))
        return set_rule(compiler, demand, count);
    /* The first item has no comma before it, so it is never part of the repeat. */
    uint32_t singles = 1;
    for (uint32_t i = 0; i < demand->count; i++) {
        const json_t *rest;
        singles = MAX(singles, json_array_size(prefix_of(demand->parts[i], &rest)));
    }
    singles = MIN(singles, count.most);

    const struct rule *items = rule_empty();
    if (count.most > singles)
        items = rule_repeat(rules, after_comma(compiler, item_rule(compiler, demand, singles)),
                            count.fewest - MIN(count.fewest, singles),
                            count.most == UNBOUNDED ? UNBOUNDED : count.most - singles);
    for (uint32_t index = singles; index-- > 1 && !compiler->error.code;) {
        items = rule_then(rules, after_comma(compiler, item_rule(compiler, demand, index)), items);
        items = index < count.fewest ? items : rule_optional(rules, items);
    }
    items = singles ? rule_then(rules, item_rule(compiler, demand, 0), items) : NULL;
    return enclose(compiler, "[", items, count.fewest == 0, "]");
}

/* ---- Objects */

/* An object from each declared name, in order, to whether it is required. */
static json_t *declared_names(struct compiler *compiler, const struct demand *demand)
{
    json_t *names = json_object(), *unused;
    struct span name;
    for (uint32_t part = 0; part < demand->count; part++)
        json_object_keylen_foreach (json_field(demand->parts[part], "properties"), name.data,
                                    name.length, unused) {
            if (compiler_spend(compiler, 1 + name.length / 16))
                json_object_setn_new(names, name.data, name.length, json_false());
        }
    for (uint32_t part = 0; part < demand->count; part++) {
        const json_t *required = json_field(demand->parts[part], "required");
        for (size_t i = 0; i < json_array_size(required); i++) {
            const json_t *item = json_array_get(required, i);
            if (!json_is_string(item))
                refuse(compiler, "required must be an array of strings");
            if (compiler_spend(compiler, 1 + json_string_length(item) / 16) &&
                json_object_setn_new(names, json_string_value(item), json_string_length(item),
                                     json_true()) != 0)
                refuse(compiler, "required holds a name that can't be a key");
        }
    }
    return names;
}

/* The schema of a member that is not declared. With a pattern, only members that match it are
 * written, and `pattern`, unless NULL, is set to it. */
static const json_t *extras_of(const json_t *schema, const char **pattern)
{
    void *first = json_object_iter(json_field(schema, "patternProperties"));
    if (pattern)
        *pattern = json_object_iter_key(first);
    return first ? json_object_iter_value(first) : json_field(schema, "additionalProperties");
}

/* `name` is NULL for one that is not declared. */
static const struct rule *member_rule(struct compiler *compiler, const struct demand *object,
                                      const struct rule *key, const struct span *name,
                                      bool required)
{
    struct rules *rules = compiler->rules;
    struct buffer *path = &compiler->path;
    size_t outer = path->length;
    buffer_printf(path, "%s%.*s", outer ? "." : "", name ? (int)name->length : 1,
                  name ? name->data : "*");
    struct demand value = {.rough = object->rough, .notation = inner_notation(object)};
    bool is_xml = object->notation == NOTATION_XML;
    if (is_xml)
        value.notation = types_are_plain_text(schema_member_types(compiler->root, name))
                             ? NOTATION_XML_TEXT
                             : NOTATION_XML_VALUE;
    for (uint32_t i = 0; i < object->count; i++) {
        const json_t *properties = json_field(object->parts[i], "properties");
        const json_t *own = name ? json_object_getn(properties, name->data, name->length) : NULL;
        demand_add(compiler, &value, own ? own : extras_of(object->parts[i], NULL));
    }
    const struct rule *rule =
        is_xml
            ? RULE_SERIES(rules, rule_text(rules, XML_KEY_START), key, rule_text(rules, ">\n"),
                          demand_rule(compiler, &value), rule_text(rules, "\n" XML_VALUE_END "\n"))
            : RULE_SERIES(rules, key, rule_text(rules, ":"),
                          rule_optional(rules, rule_text(rules, " ")),
                          demand_rule(compiler, &value));
    if (!rule && required && !object->rough && !compiler->unsatisfied)
        compiler->unsatisfied = xstrdup(buffer_text(path));
    buffer_truncate(path, outer);
    return rule;
}

static const struct rule *key_rule(struct rules *rules, struct span name)
{
    struct buffer text = {0};
    json_t *string = json_bytes(name.data, name.length);
    json_append(&text, string);
    const struct rule *rule = rule_span(rules, span_of_buffer(&text));
    json_decref(string);
    buffer_free(&text);
    return rule;
}

static bool is_bare(struct span name)
{
    for (size_t i = 0; i < name.length; i++)
        if ((uint8_t)name.data[i] <= ' ' || strchr("\"<>:,[]{}", name.data[i]))
            return false;
    return name.length > 0;
}

static const struct rule *declared_key_rule(struct compiler *compiler, const struct demand *object,
                                            struct span name)
{
    if (object->notation == NOTATION_XML && memchr(name.data, '>', name.length))
        refuse(compiler, "this model's syntax for calls has no way to write a name with '>'");
    bool bare =
        object->notation == NOTATION_XML || (object->notation == NOTATION_GEMMA && is_bare(name));
    return bare ? rule_span(compiler->rules, name) : key_rule(compiler->rules, name);
}

/* The rest of a string that is none of the sorted names, whose first `at` bytes it has matched. */
static const struct rule *other_than(struct rules *rules, const struct span *names, size_t count,
                                     size_t at)
{
    size_t start = count > 0 && names[0].length == at;
    const struct rule *rule = start ? NULL : rule_empty();
    struct characters followed = {0};
    for (size_t end = start; start < count && !rules_are_full(rules); start = end) {
        size_t next = at;
        int32_t character = unicode_next(names[start], &next);
        while (end < count && span_starts_with(names[end], span_part(names[start], 0, next)))
            end++;
        struct characters one = {0};
        characters_add(&one, character, character);
        characters_add(&followed, character, character);
        rule = rule_either(rules, rule,
                           rule_then(rules, characters_rule(rules, &one, SPELLING_JSON),
                                     other_than(rules, names + start, end - start, next)));
    }
    characters_invert(&followed);
    const struct rule *any =
        rule_repeat(rules, any_character_rule(rules, SPELLING_JSON), 0, UNBOUNDED);
    return rule_either(rules, rule,
                       rule_then(rules, characters_rule(rules, &followed, SPELLING_JSON), any));
}

static int by_bytes(const void *a, const void *b)
{
    return span_compare(*(const struct span *)a, *(const struct span *)b);
}

static int by_letters(const void *a, const void *b)
{
    return strcasecmp(((const struct span *)a)->data, ((const struct span *)b)->data);
}

/* The names that propertyNames and patternProperties allow. False if they allow any. */
static bool limit_names(struct compiler *compiler, const struct demand *demand, size_t declared,
                        const struct rule **allowed)
{
    struct demand key = {0};
    for (uint32_t i = 0; i < demand->count; i++) {
        const char *pattern;
        extras_of(demand->parts[i], &pattern);
        if (json_object_size(json_field(demand->parts[i], "patternProperties")) > !declared)
            refuse(compiler, "patternProperties is supported with one pattern, and not beside "
                             "properties or required");
        demand_add(compiler, &key, json_field(demand->parts[i], "propertyNames"));
        if (pattern)
            demand_add_new(compiler, &key, json_pack("{s:s}", "pattern", pattern));
    }
    bool limited = !demand->rough && (key.count > 0 || key.impossible);
    demand_add_new(compiler, &key, json_pack("{s:s}", "type", "string"));
    *allowed = demand->rough || (declared && !limited) ? NULL : demand_rule(compiler, &key);
    return limited;
}

/* Whether there may be members that are not declared. A schema that lists properties gets these
 * only by asking. */
static bool has_extras(const struct demand *demand)
{
    bool lists = false, asks = false;
    for (uint32_t i = 0; i < demand->count; i++) {
        const json_t *extras = extras_of(demand->parts[i], NULL);
        if (json_is_false(extras))
            return false;
        lists |= json_field(demand->parts[i], "properties") != NULL;
        asks |= extras != NULL;
    }
    return !demand->rough && (asks || !lists);
}

static const struct rule *other_name_rule(struct rules *rules, const struct span *names,
                                          size_t count)
{
    struct span *sorted = xmemdup(names, count * sizeof *names);
    qsort(sorted, count, sizeof *sorted, by_bytes);
    const struct rule *quote = rule_text(rules, "\""), *name = other_than(rules, sorted, count, 0);
    free(sorted);
    return RULE_SERIES(rules, quote, name, quote);
}

/* The key of a member that is not declared. `allowed` is the keys that limit_names gave. */
static const struct rule *extra_key_rule(struct compiler *compiler, const struct demand *object,
                                         const struct span *names, size_t count, bool limited,
                                         const struct rule *allowed)
{
    const struct rule *key = NULL;
    struct error ignored;
    bool is_xml = object->notation == NOTATION_XML;
    if ((is_xml || object->notation == NOTATION_GEMMA) && !count && !limited)
        pattern_compile(compiler->rules, span_of(BARE_NAME), SPELLING_PLAIN, &key, &ignored);
    if (key || is_xml)
        return key;
    key = count ? other_name_rule(compiler->rules, names, count) : allowed;
    return count && limited ? both_rule(compiler, key, allowed) : key;
}

static const struct rule *next_member(struct compiler *compiler, const struct demand *object,
                                      const struct rule *member)
{
    return object->notation == NOTATION_XML ? member : after_comma(compiler, member);
}

/* Members that are not declared may repeat a name, so only the first counts towards a minimum. */
static struct count_range member_counts(struct compiler *compiler, const struct demand *demand,
                                        size_t declared, size_t required)
{
    struct count_range count = demand_counts(demand, "minProperties", "maxProperties");
    if (demand->rough)
        return (struct count_range){0, UNBOUNDED};
    if (count.fewest > MAX(required, 1))
        refuse(compiler, "minProperties is supported up to 1, or the number that are required");
    if (count.most < declared)
        refuse(compiler, "maxProperties is supported from the number of properties up");
    return count;
}

const struct rule *object_rule(struct compiler *compiler, const struct demand *demand)
{
    struct rules *rules = compiler->rules;
    json_t *declared = declared_names(compiler, demand), *required;
    struct span *names = xcalloc(json_object_size(declared) + 1, sizeof *names), name;
    size_t count = 0, required_count = 0;
    json_object_keylen_foreach (declared, name.data, name.length, required) {
        if (name.length > MAX_NAME_BYTES)
            refuse(compiler, "a property's name can have at most %d bytes", MAX_NAME_BYTES);
        if (json_is_true(required) || !demand->rough)
            names[count++] = name;
        required_count += json_is_true(required);
    }
    if (demand->notation == NOTATION_GEMMA)
        qsort(names, count, sizeof *names, by_letters);
    struct count_range members = member_counts(compiler, demand, count, required_count);
    const struct rule *allowed, *extra = NULL;
    bool limited = limit_names(compiler, demand, json_object_size(declared), &allowed);
    if (has_extras(demand) && members.most > count && !compiler->error.code) {
        const struct rule *key = extra_key_rule(compiler, demand, names, count, limited, allowed);
        extra = member_rule(compiler, demand, key, NULL, false);
    }
    uint32_t extras =
        members.most == UNBOUNDED ? UNBOUNDED : members.most - MIN(members.most, count);

    /* The rules are built from the last member backwards. `leading` matches the remaining members
     * where they start the object: at least one, with no comma first. `following` matches any
     * number of them after an earlier member. */
    const struct rule *another = next_member(compiler, demand, extra);
    const struct rule *following = rule_repeat(rules, another, 0, extras);
    const struct rule *leading = rule_then(
        rules, extra, extras == UNBOUNDED ? following : rule_repeat(rules, another, 0, extras - 1));
    bool may_be_empty = true;
    while (count-- > 0 && !compiler->error.code) {
        name = names[count];
        bool optional = json_is_false(json_object_getn(declared, name.data, name.length));
        const struct rule *key = declared_key_rule(compiler, demand, name);
        key = limited && !both_rule(compiler, key_rule(rules, name), allowed) ? NULL : key;
        const struct rule *rest =
            rule_then(rules, member_rule(compiler, demand, key, &name, !optional), following);
        may_be_empty &= optional;
        leading = optional ? rule_either(rules, rest, leading) : rest;
        following = next_member(compiler, demand, leading);
        following = may_be_empty ? rule_optional(rules, following) : following;
    }
    free(names);
    json_decref(declared);
    may_be_empty &= members.fewest == 0;
    if (demand->notation == NOTATION_XML)
        return may_be_empty ? rule_optional(rules, leading) : leading;
    return enclose(compiler, "{", leading, may_be_empty, "}");
}
