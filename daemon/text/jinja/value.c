#include "text/jinja/value.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"

struct value value_undefined(struct span name)
{
    return (struct value){.kind = VALUE_UNDEFINED, .text = name};
}

struct value value_none(void)
{
    return (struct value){.kind = VALUE_NONE};
}

struct value value_bool(bool truth)
{
    return (struct value){.kind = VALUE_BOOL, .integer = truth};
}

struct value value_integer(int64_t integer)
{
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

struct value value_float(double real)
{
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

struct value value_string(struct span text)
{
    return (struct value){.kind = VALUE_STRING, .text = text};
}

struct value value_list(struct list list, enum value_flavor flavor)
{
    return (struct value){.kind = VALUE_LIST, .flavor = flavor, .list = list};
}

struct value value_new_dict(struct run *run)
{
    return (struct value){.kind = VALUE_DICT, .dict = run_allocate(run, sizeof(struct dict))};
}

static struct value value_pair(struct run *run, struct value first, struct value second)
{
    struct list pair = {0};
    list_add(run, &pair, first);
    list_add(run, &pair, second);
    return value_list(pair, FLAVOR_TUPLE);
}

static struct value container_from_json(struct run *run, const json_t *json)
{
    if (json_is_array(json)) {
        struct list list = {0};
        for (size_t i = 0; i < json_array_size(json); i++)
            list_add(run, &list, value_from_json(run, json_array_get(json, i)));
        return value_list(list, FLAVOR_PLAIN);
    }
    struct value object = value_new_dict(run);
    struct span key;
    json_t *member = NULL;
    json_object_keylen_foreach ((json_t *)json, key.data, key.length, member) {
        list_add(run, &object.dict->keys, value_string(key));
        list_add(run, &object.dict->values, value_from_json(run, member));
    }
    return object;
}

struct value value_from_json(struct run *run, const json_t *json)
{
    if (json_is_string(json))
        return value_string((struct span){json_string_value(json), json_string_length(json)});
    if (json_is_integer(json))
        return value_integer(json_integer_value(json));
    if (json_wide_integer(json))
        return (struct value){.kind = VALUE_WIDE_INTEGER, .text = span_of(json_wide_integer(json))};
    double real;
    if (json_as_number(json, &real))
        return value_float(real);
    if (json_is_boolean(json))
        return value_bool(json_is_true(json));
    if (!json_is_array(json) && !json_is_object(json))
        return value_none();
    run_enter(run);
    struct value container = container_from_json(run, json);
    run_leave(run);
    return container;
}

/* ---- Containers */

void list_add(struct run *run, struct list *list, struct value item)
{
    if (!list->items || list->count == list->capacity) {
        list->capacity = MAX(2, 2 * list->count);
        struct value *items = run_allocate(run, list->capacity * sizeof *items);
        if (list->items)
            memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

struct value *dict_find(struct run *run, const struct dict *dict, struct value key)
{
    for (size_t i = 0; i < dict->keys.count; i++)
        if (value_equal(run, dict->keys.items[i], key))
            return &dict->values.items[i];
    return NULL;
}

void dict_put(struct run *run, struct dict *dict, struct value key, struct value value)
{
    struct value *slot = dict_find(run, dict, key);
    if (slot) {
        *slot = value;
        return;
    }
    list_add(run, &dict->keys, key);
    list_add(run, &dict->values, value);
}

struct list dict_pairs(struct run *run, const struct dict *dict)
{
    struct list pairs = {0};
    for (size_t i = 0; i < dict->keys.count; i++)
        list_add(run, &pairs, value_pair(run, dict->keys.items[i], dict->values.items[i]));
    return pairs;
}

struct list value_items(struct run *run, struct value value)
{
    if (value.kind == VALUE_LIST || value.kind == VALUE_DICT) {
        struct list items = value.kind == VALUE_LIST ? value.list : value.dict->keys;
        run_spend(run, items.count);
        return items;
    }
    if (value.kind != VALUE_STRING && value.kind != VALUE_UNDEFINED)
        value_refuse(run, value, "something to iterate over");
    struct list characters = {0};
    for (size_t start = 0, end = 0; value.kind == VALUE_STRING && start < value.text.length;
         start = end) {
        unicode_next(value.text, &end);
        list_add(run, &characters, value_string(span_part(value.text, start, end)));
    }
    return characters;
}

/* A merge sort of positions. qsort won't do, since a comparison may leave by longjmp. */
struct list list_sorted(struct run *run, struct list items, struct list keys, bool reverse)
{
    size_t count = keys.count;
    size_t *order = run_allocate(run, count * sizeof *order);
    size_t *merged = run_allocate(run, count * sizeof *merged);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count);
            size_t end = MIN(middle + width, count);
            for (size_t to = start, left = start, right = middle; to < end; to++) {
                bool take_right = left == middle;
                if (left < middle && right < end) {
                    int sign =
                        value_compare(run, keys.items[order[right]], keys.items[order[left]]);
                    take_right = reverse ? sign > 0 : sign < 0;
                }
                merged[to] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    struct list sorted = {0};
    for (size_t i = 0; i < items.count; i++)
        list_add(run, &sorted, items.items[order[i]]);
    return sorted;
}

/* ---- Types */

const char *value_type(struct value value)
{
    static const char *const names[] = {
        [VALUE_UNDEFINED] = "Undefined", [VALUE_NONE] = "NoneType", [VALUE_BOOL] = "bool",
        [VALUE_INTEGER] = "int",         [VALUE_FLOAT] = "float",   [VALUE_STRING] = "str",
        [VALUE_LIST] = "list",           [VALUE_DICT] = "dict",     [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "LoopContext",    [VALUE_MACRO] = "Macro",   [VALUE_BUILTIN] = "function",
        [VALUE_WIDE_INTEGER] = "int",
    };
    return names[value.kind];
}

bool value_is_integer(struct value value)
{
    return value.kind == VALUE_BOOL || value.kind == VALUE_INTEGER;
}

bool value_is_number(struct value value)
{
    return value_is_integer(value) || value.kind == VALUE_FLOAT || value.kind == VALUE_WIDE_INTEGER;
}

bool value_is_unset(struct value value)
{
    return value.kind == VALUE_UNDEFINED || value.kind == VALUE_NONE;
}

bool value_is_true(struct value value)
{
    switch (value.kind) {
    case VALUE_BOOL:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
        return value.list.count > 0 || value.flavor == FLAVOR_GENERATOR;
    case VALUE_DICT:
        return value.dict->keys.count > 0;
    default:
        return !value_is_unset(value);
    }
}

void value_refuse(struct run *run, struct value value, const char *wanted)
{
    if (value.kind == VALUE_UNDEFINED)
        run_fail(run, ERR_INVALID, "'%.*s' is undefined", SPAN_ARGS(value.text));
    if (value.kind == VALUE_WIDE_INTEGER)
        run_fail(run, ERR_UNSUPPORTED, "integers beyond 64 bits can only be printed and compared");
    run_fail(run, ERR_INVALID, "expected %s, not %s", wanted, value_type(value));
}

int64_t value_as_integer(struct run *run, struct value value)
{
    if (!value_is_integer(value))
        value_refuse(run, value, "an integer");
    return value.integer;
}

double value_as_float(struct run *run, struct value value)
{
    if (!value_is_number(value) || value.kind == VALUE_WIDE_INTEGER)
        value_refuse(run, value, "a number");
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct span value_as_text(struct run *run, struct value value)
{
    if (value.kind != VALUE_STRING)
        value_refuse(run, value, "a string");
    return value.text;
}

/* ---- Comparing */

/* The first position at which the lists differ, or where the shorter ends. */
static size_t common_length(struct run *run, struct list a, struct list b)
{
    run_enter(run);
    size_t at = 0;
    while (at < a.count && at < b.count && value_equal(run, a.items[at], b.items[at]))
        at++;
    run_leave(run);
    return at;
}

static bool dicts_equal(struct run *run, const struct dict *a, const struct dict *b)
{
    run_enter(run);
    bool equal = a->keys.count == b->keys.count;
    for (size_t i = 0; equal && a != b && i < a->keys.count; i++) {
        const struct value *other = dict_find(run, b, a->keys.items[i]);
        equal = other && value_equal(run, a->values.items[i], *other);
    }
    run_leave(run);
    return equal;
}

bool value_equal(struct run *run, struct value a, struct value b)
{
    run_spend(run, 1);
    if (a.kind != b.kind && !(value_is_number(a) && value_is_number(b)))
        return false;
    switch (a.kind) {
    case VALUE_BOOL:
    case VALUE_INTEGER:
    case VALUE_WIDE_INTEGER:
    case VALUE_FLOAT:
        return value_compare(run, a, b) == 0;
    case VALUE_STRING:
        return a.text.length == b.text.length && value_compare(run, a, b) == 0;
    case VALUE_LIST:
        return a.flavor == b.flavor && a.list.count == b.list.count &&
               common_length(run, a.list, b.list) == a.list.count;
    case VALUE_DICT:
        return dicts_equal(run, a.dict, b.dict);
    case VALUE_NAMESPACE:
        return a.dict == b.dict;
    default:
        return value_is_unset(a);
    }
}

/* Any number is written out in full, so that nothing is rounded. */
static int compare_wide(struct run *run, struct value wide, struct value other)
{
    run_spend_bytes(run, wide.text.length);
    if (other.kind == VALUE_WIDE_INTEGER) {
        run_spend_bytes(run, other.text.length);
        return json_compare_digits(wide.text.data, other.text.data);
    }
    double real = value_as_float(run, other);
    if (isinf(real))
        return real < 0 ? 1 : -1;
    char digits[DBL_MAX_10_EXP + 3];
    run_spend(run, sizeof digits);
    snprintf(digits, sizeof digits, "%.0f", value_is_integer(other) ? 0 : real);
    return json_compare_digits(wide.text.data, digits);
}

int value_compare(struct run *run, struct value a, struct value b)
{
    if (a.kind == VALUE_STRING) {
        struct span other = value_as_text(run, b);
        run_spend_bytes(run, MIN(a.text.length, other.length));
        return span_compare(a.text, other);
    }
    if (a.kind == VALUE_LIST && b.kind == VALUE_LIST) {
        size_t at = common_length(run, a.list, b.list);
        if (at == a.list.count || at == b.list.count)
            return (at < a.list.count) - (at < b.list.count);
        run_enter(run);
        int sign = value_compare(run, a.list.items[at], b.list.items[at]);
        run_leave(run);
        return sign;
    }
    if (a.kind == VALUE_WIDE_INTEGER)
        return compare_wide(run, a, b);
    if (b.kind == VALUE_WIDE_INTEGER)
        return -compare_wide(run, b, a);
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    double left = value_as_float(run, a);
    double right = value_as_float(run, b);
    return (left > right) - (left < right);
}
