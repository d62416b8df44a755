/* list_filters.c - the filters on lists and dicts. */
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/text.h"

enum {
    SELECT_REJECTS = 1,
    SELECT_BY_ATTRIBUTE = 2,
};

/* A part of a path that is all digits is an index. */
static struct value path_key(struct value part)
{
    enum {
        DIGIT_LIMIT = 9
    };
    int64_t index = 0;
    for (size_t i = 0; i < part.text.length; i++) {
        if (i == DIGIT_LIMIT || part.text.data[i] < '0' || part.text.data[i] > '9')
            return part;
        index = 10 * index + (part.text.data[i] - '0');
    }
    return part.text.length > 0 ? value_integer(index) : part;
}

/* Of each item, the attribute at a path such as "function.name"; with no path, the item itself. */
static struct list attributes_of(struct run *run, struct list items, struct value path)
{
    if (value_is_unset(path))
        return items;
    struct list parts =
        text_split(run, value_to_string(run, path).text, value_string(span_of(".")), -1);
    struct list attributes = {0};
    for (size_t i = 0; i < items.count; i++) {
        struct value attribute = items.items[i];
        run_spend(run, parts.count);
        for (size_t part = 0; part < parts.count; part++)
            attribute = get_item(run, attribute, path_key(parts.items[part]));
        list_add(run, &attributes, attribute);
    }
    return attributes;
}

/* What items are compared by. Jinja ignores case unless told otherwise. */
static struct list keys_of(struct run *run, struct list items, struct value path,
                           struct value case_sensitive)
{
    struct list attributes = attributes_of(run, items, path);
    struct list keys = {0};
    for (size_t i = 0; i < attributes.count; i++) {
        struct value key = attributes.items[i];
        if (key.kind == VALUE_STRING && !value_is_true(case_sensitive))
            key = value_string(text_recase(run, key.text, CASE_LOWER));
        list_add(run, &keys, key);
    }
    return keys;
}

static struct list self_items(const struct call *call)
{
    return value_items(call->run, call->self);
}

/* The lazy filters take anything false, such as none, for an empty list. */
static struct list self_items_if_any(const struct call *call)
{
    return value_is_true(call->self) ? self_items(call) : (struct list){0};
}

static const struct dict *self_dict(const struct call *call)
{
    if (call->self.kind != VALUE_DICT)
        value_refuse(call->run, call->self, "a dict");
    return call->self.dict;
}

static struct value filter_length(const struct call *call)
{
    if (call->self.kind == VALUE_LIST)
        return value_integer((int64_t)call->self.list.count);
    if (call->self.kind != VALUE_STRING)
        return value_integer((int64_t)self_items(call).count);
    run_spend_bytes(call->run, call->self.text.length);
    return value_integer((int64_t)unicode_count(call->self.text));
}

static struct value filter_list(const struct call *call)
{
    return value_list(self_items(call), FLAVOR_PLAIN);
}

/* The variant is the index. */
static struct value filter_end(const struct call *call)
{
    struct value sequence = call->self.kind == VALUE_STRING ? call->self : filter_list(call);
    return get_item(call->run, sequence, value_integer(call->variant));
}

static struct value filter_reverse(const struct call *call)
{
    struct value sequence = call->self.kind == VALUE_STRING ? call->self : filter_list(call);
    return get_slice(call->run, sequence, value_none(), value_none(), value_integer(-1));
}

static struct value filter_items(const struct call *call)
{
    struct list pairs = {0};
    if (call->self.kind != VALUE_UNDEFINED)
        pairs = dict_pairs(call->run, self_dict(call));
    return value_list(pairs, FLAVOR_GENERATOR);
}

static struct value filter_join(const struct call *call)
{
    struct list items = attributes_of(call->run, self_items(call), call->argument[1]);
    return value_string(
        text_join(call->run, items, value_to_string(call->run, call->argument[0]).text));
}

static struct value filter_sum(const struct call *call)
{
    struct list items = attributes_of(call->run, self_items(call), call->argument[0]);
    struct value sum = value_is_unset(call->argument[1]) ? value_integer(0) : call->argument[1];
    for (size_t i = 0; i < items.count; i++)
        sum = operate(call->run, OP_ADD, sum, items.items[i]);
    return sum;
}

static struct value filter_sort(const struct call *call)
{
    struct list items = self_items(call);
    struct list keys = keys_of(call->run, items, call->argument[2], call->argument[1]);
    return value_list(list_sorted(call->run, items, keys, value_is_true(call->argument[0])),
                      FLAVOR_PLAIN);
}

static struct value filter_dictsort(const struct call *call)
{
    struct run *run = call->run;
    const struct dict *dict = self_dict(call);
    bool by_value = value_equal(run, call->argument[1], value_string(span_of("value")));
    struct list keys =
        keys_of(run, by_value ? dict->values : dict->keys, value_none(), call->argument[0]);
    return value_list(
        list_sorted(run, dict_pairs(run, dict), keys, value_is_true(call->argument[2])),
        FLAVOR_PLAIN);
}

/* The variant says whether it is the largest. */
static struct value filter_extreme(const struct call *call)
{
    struct list items = self_items(call);
    struct list keys = keys_of(call->run, items, call->argument[1], call->argument[0]);
    struct list sorted = list_sorted(call->run, items, keys, call->variant);
    return get_item(call->run, value_list(sorted, FLAVOR_PLAIN), value_integer(0));
}

static struct value filter_unique(const struct call *call)
{
    struct list items = self_items(call);
    struct list keys = keys_of(call->run, items, call->argument[1], call->argument[0]);
    struct dict first_by_key = {0};
    for (size_t i = 0; i < keys.count; i++)
        if (!dict_find(call->run, &first_by_key, keys.items[i]))
            dict_put(call->run, &first_by_key, keys.items[i], items.items[i]);
    return value_list(first_by_key.values, FLAVOR_GENERATOR);
}

/* Takes the first positional argument off, leaving those for the filter or test that it names. */
static struct value shift(struct run *run, struct arguments *arguments)
{
    if (arguments->positional.count == 0)
        run_fail(run, ERR_INVALID, "a filter lacks the name of its attribute or filter");
    arguments->positional.count--;
    return *arguments->positional.items++;
}

static struct value filter_select(const struct call *call)
{
    struct run *run = call->run;
    struct arguments rest = call->all;
    struct list items = self_items_if_any(call);
    struct list tested = attributes_of(
        run, items, call->variant & SELECT_BY_ATTRIBUTE ? shift(run, &rest) : value_none());
    const struct builtin *test = NULL;
    if (rest.positional.count > 0)
        test = require_test(run, value_as_text(run, shift(run, &rest)));

    struct list selected = {0};
    for (size_t i = 0; i < items.count && i < tested.count; i++) {
        struct value verdict =
            test ? call_builtin(run, test, tested.items[i], rest) : tested.items[i];
        if (value_is_true(verdict) == !(call->variant & SELECT_REJECTS))
            list_add(run, &selected, items.items[i]);
    }
    return value_list(selected, FLAVOR_GENERATOR);
}

static struct list map_attribute(const struct call *call, struct value path)
{
    struct run *run = call->run;
    const struct value *fallback =
        dict_find(run, &call->all.keywords, value_string(span_of("default")));
    struct list attributes = attributes_of(run, self_items_if_any(call), path);
    struct list mapped = {0};
    for (size_t i = 0; i < attributes.count; i++) {
        bool replaced =
            attributes.items[i].kind == VALUE_UNDEFINED && fallback && fallback->kind != VALUE_NONE;
        list_add(run, &mapped, replaced ? *fallback : attributes.items[i]);
    }
    return mapped;
}

static struct value filter_map(const struct call *call)
{
    struct run *run = call->run;
    struct arguments rest = call->all;
    const struct value *path = dict_find(run, &rest.keywords, value_string(span_of("attribute")));
    if (path && rest.positional.count == 0)
        return value_list(map_attribute(call, *path), FLAVOR_GENERATOR);

    const struct builtin *filter = require_filter(run, value_as_text(run, shift(run, &rest)));
    struct list items = self_items_if_any(call);
    struct list mapped = {0};
    for (size_t i = 0; i < items.count; i++)
        list_add(run, &mapped, call_builtin(run, filter, items.items[i], rest));
    return value_list(mapped, FLAVOR_GENERATOR);
}

const struct builtin jinja_list_filters[] = {
    {"count", filter_length, 0, {0}},
    {"dictsort", filter_dictsort, 0, {"case_sensitive", "by", "reverse"}},
    {"first", filter_end, 0, {0}},
    {"items", filter_items, 0, {0}},
    {"join", filter_join, 0, {"d", "attribute"}},
    {"last", filter_end, -1, {0}},
    {"length", filter_length, 0, {0}},
    {"list", filter_list, 0, {0}},
    {"map", filter_map, 0, {"*"}},
    {"max", filter_extreme, true, {"case_sensitive", "attribute"}},
    {"min", filter_extreme, false, {"case_sensitive", "attribute"}},
    {"reject", filter_select, SELECT_REJECTS, {"*"}},
    {"rejectattr", filter_select, SELECT_REJECTS | SELECT_BY_ATTRIBUTE, {"*"}},
    {"reverse", filter_reverse, 0, {0}},
    {"select", filter_select, 0, {"*"}},
    {"selectattr", filter_select, SELECT_BY_ATTRIBUTE, {"*"}},
    {"sort", filter_sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"sum", filter_sum, 0, {"attribute", "start"}},
    {"unique", filter_unique, 0, {"case_sensitive", "attribute"}},
    {0},
};
