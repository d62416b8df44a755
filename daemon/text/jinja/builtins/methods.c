/* methods.c - Python's methods of strings and dicts, without those that would change a value. */
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/text.h"

static struct span text_argument(const struct call *call, size_t index)
{
    return value_as_text(call->run, call->argument[index]);
}

static struct value string_strip(const struct call *call)
{
    return value_string(text_strip(call->run, call->self.text, call->argument[0], call->variant));
}

static struct value string_recase(const struct call *call)
{
    return value_string(text_recase(call->run, call->self.text, call->variant));
}

static struct value string_replace(const struct call *call)
{
    return value_string(text_replace(call->run, call->self.text, text_argument(call, 0),
                                     text_argument(call, 1), integer_argument(call, 2, -1)));
}

static struct value string_split(const struct call *call)
{
    return value_list(
        text_split(call->run, call->self.text, call->argument[0], integer_argument(call, 1, -1)),
        FLAVOR_PLAIN);
}

static struct value reversed(struct run *run, struct value value)
{
    if (value_is_unset(value))
        return value;
    return get_slice(run, value, value_none(), value_none(), value_integer(-1));
}

/* rsplit is split on the reversed text. */
static struct value string_rsplit(const struct call *call)
{
    struct run *run = call->run;
    struct list parts = text_split(run, reversed(run, call->self).text,
                                   reversed(run, call->argument[0]), integer_argument(call, 1, -1));
    for (size_t i = 0; i < parts.count; i++)
        parts.items[i] = reversed(run, parts.items[i]);
    return reversed(run, value_list(parts, FLAVOR_PLAIN));
}

static struct value string_splitlines(const struct call *call)
{
    return value_list(text_lines(call->run, call->self.text), FLAVOR_PLAIN);
}

static struct value string_join(const struct call *call)
{
    struct list items = value_items(call->run, call->argument[0]);
    for (size_t i = 0; i < items.count; i++)
        value_as_text(call->run, items.items[i]);
    return value_string(text_join(call->run, items, call->self.text));
}

/* The variant is the side. */
static bool has_affix(const struct call *call, struct span affix)
{
    struct span text = call->self.text;
    run_spend_bytes(call->run, affix.length);
    if (call->variant == SIDE_RIGHT && text.length > affix.length)
        text = span_part(text, text.length - affix.length, text.length);
    return span_starts_with(text, affix);
}

static struct value string_has_affix(const struct call *call)
{
    if (call->argument[0].flavor != FLAVOR_TUPLE)
        return value_bool(has_affix(call, text_argument(call, 0)));
    struct list affixes = call->argument[0].list;
    bool found = false;
    for (size_t i = 0; i < affixes.count && !found; i++)
        found = has_affix(call, value_as_text(call->run, affixes.items[i]));
    return value_bool(found);
}

static struct value string_remove_affix(const struct call *call)
{
    struct span text = call->self.text;
    struct span affix = text_argument(call, 0);
    size_t cut = has_affix(call, affix) ? affix.length : 0;
    return value_string(call->variant == SIDE_LEFT ? span_part(text, cut, text.length)
                                                   : span_part(text, 0, text.length - cut));
}

static struct value string_find(const struct call *call)
{
    size_t at = text_find(call->run, call->self.text, 0, text_argument(call, 0));
    return value_integer(
        at == SIZE_MAX ? -1 : (int64_t)unicode_count(span_part(call->self.text, 0, at)));
}

static struct value string_count(const struct call *call)
{
    struct value wanted = value_string(text_argument(call, 0));
    return value_integer((int64_t)text_split(call->run, call->self.text, wanted, -1).count - 1);
}

/* What stands between the braces of a format: nothing, a digit or a keyword. */
static struct value format_field(const struct call *call, struct span field, size_t *next_index)
{
    bool is_digit = field.length == 1 && field.data[0] >= '0' && field.data[0] <= '9';
    const struct value *found = dict_find(call->run, &call->all.keywords, value_string(field));
    if (field.length == 0 || is_digit) {
        size_t index = is_digit ? (size_t)(field.data[0] - '0') : (*next_index)++;
        found = index < call->all.positional.count ? &call->all.positional.items[index] : NULL;
    }
    if (!found)
        run_fail(call->run, ERR_UNSUPPORTED, "'format' cannot fill {%.*s}", SPAN_ARGS(field));
    return *found;
}

static struct value string_format(const struct call *call)
{
    struct run *run = call->run;
    struct span format = call->self.text;
    size_t begin = capture_begin(run);
    for (size_t at = 0, next_index = 0; at < format.length; at++) {
        char byte = format.data[at];
        bool doubled =
            (byte == '{' || byte == '}') && at + 1 < format.length && format.data[at + 1] == byte;
        if (doubled || byte != '{') {
            emit(run, span_part(format, at, at + 1));
            at += doubled;
            continue;
        }
        size_t end = text_find(run, format, at, span_of("}"));
        if (end == SIZE_MAX)
            run_fail(run, ERR_INVALID, "a format has a '{' that is not closed");
        emit_value(run, format_field(call, span_part(format, at + 1, end), &next_index));
        at = end;
    }
    return value_string(capture_end(run, begin));
}

static const struct builtin string_methods[] = {
    {"capitalize", string_recase, CASE_CAPITALIZED, {0}},
    {"count", string_count, 0, {"sub"}},
    {"endswith", string_has_affix, SIDE_RIGHT, {"suffix"}},
    {"find", string_find, 0, {"sub"}},
    {"format", string_format, 0, {"*"}},
    {"join", string_join, 0, {"iterable"}},
    {"lower", string_recase, CASE_LOWER, {0}},
    {"lstrip", string_strip, SIDE_LEFT, {"chars"}},
    {"removeprefix", string_remove_affix, SIDE_LEFT, {"prefix"}},
    {"removesuffix", string_remove_affix, SIDE_RIGHT, {"suffix"}},
    {"replace", string_replace, 0, {"old", "new", "count"}},
    {"rsplit", string_rsplit, 0, {"sep", "maxsplit"}},
    {"rstrip", string_strip, SIDE_RIGHT, {"chars"}},
    {"split", string_split, 0, {"sep", "maxsplit"}},
    {"splitlines", string_splitlines, 0, {0}},
    {"startswith", string_has_affix, SIDE_LEFT, {"prefix"}},
    {"strip", string_strip, SIDE_BOTH, {"chars"}},
    {"title", string_recase, CASE_TITLE, {0}},
    {"upper", string_recase, CASE_UPPER, {0}},
    {0},
};

static struct value dict_get(const struct call *call)
{
    const struct value *found = dict_find(call->run, call->self.dict, call->argument[0]);
    if (found)
        return *found;
    return call->all.positional.count > 1 ? call->argument[1] : value_none();
}

static struct value dict_items(const struct call *call)
{
    return value_list(dict_pairs(call->run, call->self.dict), FLAVOR_PLAIN);
}

static struct value dict_keys(const struct call *call)
{
    return value_list(call->self.dict->keys, FLAVOR_PLAIN);
}

static struct value dict_values(const struct call *call)
{
    return value_list(call->self.dict->values, FLAVOR_PLAIN);
}

static const struct builtin dict_methods[] = {
    {"get", dict_get, 0, {"key", "default"}},
    {"items", dict_items, 0, {0}},
    {"keys", dict_keys, 0, {0}},
    {"values", dict_values, 0, {0}},
    {0},
};

static struct value loop_cycle(const struct call *call)
{
    struct list choices = call->all.positional;
    if (choices.count == 0)
        run_fail(call->run, ERR_INVALID, "loop.cycle needs something to cycle through");
    return choices.items[call->self.loop->index % choices.count];
}

static struct value loop_changed(const struct call *call)
{
    struct loop *loop = call->self.loop;
    struct value now = value_list(call->all.positional, FLAVOR_TUPLE);
    if (loop->watched && value_equal(call->run, *loop->watched, now))
        return value_bool(false);
    loop->watched = run_allocate(call->run, sizeof now);
    *loop->watched = now;
    return value_bool(true);
}

static const struct builtin loop_methods[] = {
    {"changed", loop_changed, 0, {"*"}},
    {"cycle", loop_cycle, 0, {"*"}},
    {0},
};

struct value find_method(struct run *run, struct value receiver, struct span name)
{
    static const struct builtin *const tables[VALUE_BUILTIN + 1] = {
        [VALUE_STRING] = string_methods,
        [VALUE_DICT] = dict_methods,
        [VALUE_LOOP] = loop_methods,
    };
    const struct builtin *table = tables[receiver.kind];
    const struct builtin *method = table ? find_builtin(table, name) : NULL;
    if (!method)
        return value_undefined(name);
    struct value *kept = run_allocate(run, sizeof *kept);
    *kept = receiver;
    return (struct value){.kind = VALUE_BUILTIN, .builtin = method, .receiver = kept};
}
