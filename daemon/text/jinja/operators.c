#include "text/jinja/operators.h"

#include <math.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/text.h"

/* ---- Arithmetic. Division rounds down, as in Python. */

static bool power_overflows(struct run *run, int64_t base, int64_t exponent, int64_t *result)
{
    *result = 1;
    for (int64_t i = 0; i < exponent; i++) {
        run_spend(run, 1);
        if (__builtin_mul_overflow(*result, base, result))
            return true;
    }
    return false;
}

static bool integers_overflow(struct run *run, enum operation operation, int64_t a, int64_t b,
                              int64_t *result)
{
    if (operation == OP_ADD)
        return __builtin_add_overflow(a, b, result);
    if (operation == OP_SUBTRACT)
        return __builtin_sub_overflow(a, b, result);
    if (operation == OP_MULTIPLY)
        return __builtin_mul_overflow(a, b, result);
    if (operation == OP_POWER)
        return power_overflows(run, a, b, result);
    if (b == 0 || (a == INT64_MIN && b == -1))
        return true;
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = operation == OP_FLOOR_DIVIDE ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
    return false;
}

static double operate_on_floats(enum operation operation, double a, double b)
{
    switch (operation) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_FLOOR_DIVIDE:
        return floor(a / b);
    case OP_REMAINDER:
        return fmod(a, b) + (fmod(a, b) * b < 0 ? b : 0);
    default:
        return pow(a, b);
    }
}

static struct value operate_on_numbers(struct run *run, enum operation operation, struct value a,
                                       struct value b)
{
    double left = value_as_float(run, a);
    double right = value_as_float(run, b);
    if (right == 0 && operation >= OP_DIVIDE && operation <= OP_REMAINDER)
        run_fail(run, ERR_INVALID, "division by zero");
    if (!value_is_integer(a) || !value_is_integer(b) || operation == OP_DIVIDE ||
        (operation == OP_POWER && right < 0))
        return value_float(operate_on_floats(operation, left, right));
    int64_t result = 0;
    if (integers_overflow(run, operation, a.integer, b.integer, &result))
        run_fail(run, ERR_UNSUPPORTED, "integers beyond 64 bits are not supported");
    return value_integer(result);
}

/* ---- Strings and lists */

static void list_extend(struct run *run, struct list *list, struct list more)
{
    run_spend(run, 1 + more.count);
    for (size_t i = 0; i < more.count; i++)
        list_add(run, list, more.items[i]);
}

static struct value add_strings(struct run *run, struct value a, struct value b)
{
    if (b.kind != VALUE_STRING)
        value_refuse(run, b, "a string to add to a string");
    if (a.flavor != FLAVOR_MARKUP && b.flavor != FLAVOR_MARKUP)
        return text_concatenate(run, a, b);
    struct value markup = text_concatenate(run, text_escape(run, a), text_escape(run, b));
    markup.flavor = FLAVOR_MARKUP;
    return markup;
}

static struct value add_lists(struct run *run, struct value a, struct value b)
{
    if (b.kind != VALUE_LIST)
        value_refuse(run, b, "a list to add to a list");
    struct list sum = {0};
    list_extend(run, &sum, a.list);
    list_extend(run, &sum, b.list);
    return value_list(sum, a.flavor);
}

static struct value repeat(struct run *run, struct value sequence, int64_t times)
{
    if (sequence.kind == VALUE_STRING)
        return value_string(text_repeat(run, sequence.text, times));
    struct list repeated = {0};
    for (int64_t i = 0; i < times; i++)
        list_extend(run, &repeated, sequence.list);
    return value_list(repeated, sequence.flavor);
}

static bool is_sequence(struct value value)
{
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST;
}

static struct value operate_arithmetic(struct run *run, enum operation operation, struct value a,
                                       struct value b)
{
    if (operation == OP_ADD && is_sequence(a))
        return a.kind == VALUE_STRING ? add_strings(run, a, b) : add_lists(run, a, b);
    if (operation == OP_MULTIPLY && is_sequence(a))
        return repeat(run, a, value_as_integer(run, b));
    if (operation == OP_MULTIPLY && is_sequence(b))
        return repeat(run, b, value_as_integer(run, a));
    if (operation == OP_REMAINDER && a.kind == VALUE_STRING) {
        struct list values = b.flavor == FLAVOR_TUPLE ? b.list : (struct list){&b, 1, 1};
        return value_string(text_percent_format(run, a.text, values));
    }
    return operate_on_numbers(run, operation, a, b);
}

static bool contains(struct run *run, struct value container, struct value wanted)
{
    if (container.kind == VALUE_STRING)
        return text_find(run, container.text, 0, value_as_text(run, wanted)) != SIZE_MAX;
    struct list items = value_items(run, container);
    for (size_t i = 0; i < items.count; i++)
        if (value_equal(run, items.items[i], wanted))
            return true;
    return false;
}

struct value operate(struct run *run, enum operation operation, struct value a, struct value b)
{
    switch (operation) {
    case OP_CONCATENATE:
        return text_concatenate(run, value_to_string(run, a), value_to_string(run, b));
    case OP_EQUAL:
    case OP_NOT_EQUAL:
        return value_bool(value_equal(run, a, b) == (operation == OP_EQUAL));
    case OP_LESS:
    case OP_GREATER_OR_EQUAL:
        return value_bool((value_compare(run, a, b) < 0) == (operation == OP_LESS));
    case OP_GREATER:
    case OP_LESS_OR_EQUAL:
        return value_bool((value_compare(run, a, b) > 0) == (operation == OP_GREATER));
    case OP_IN:
    case OP_NOT_IN:
        return value_bool(contains(run, b, a) == (operation == OP_IN));
    default:
        return operate_arithmetic(run, operation, a, b);
    }
}

/* ---- Attributes and items */

static struct value loop_attribute(const struct loop *loop, struct span name)
{
    int64_t index = (int64_t)loop->index;
    int64_t count = (int64_t)loop->items.count;
    if (span_is(name, "first") || span_is(name, "last"))
        return value_bool(index == (span_is(name, "first") ? 0 : count - 1));
    if (span_is(name, "previtem") && index > 0)
        return loop->items.items[index - 1];
    if (span_is(name, "nextitem") && index + 1 < count)
        return loop->items.items[index + 1];
    const struct {
        const char *name;
        int64_t number;
    } numbers[] = {
        {"index0", index},       {"index", index + 1},        {"revindex0", count - index - 1},
        {"length", count},       {"revindex", count - index}, {"depth", loop->depth + 1},
        {"depth0", loop->depth},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (span_is(name, numbers[i].name))
            return value_integer(numbers[i].number);
    return value_undefined(name);
}

static struct value character_at(struct run *run, struct span text, int64_t index)
{
    size_t start = index < 0 ? text.length : 0;
    size_t origin = start;
    for (; index < 0 && start > 0; index++)
        unicode_previous(text, &start);
    for (; index > 0 && start < text.length; index--)
        unicode_next(text, &start);
    run_spend(run, MAX(start, origin) - MIN(start, origin));
    if (index != 0 || start == text.length)
        return value_undefined(span_of("a character past the end of a string"));
    size_t end = start;
    unicode_next(text, &end);
    return value_string(span_part(text, start, end));
}

static struct value find_item(struct run *run, struct value value, struct value key)
{
    if (value.kind == VALUE_UNDEFINED)
        value_refuse(run, value, "a value");
    if (value.kind == VALUE_DICT || value.kind == VALUE_NAMESPACE) {
        const struct value *found = dict_find(run, value.dict, key);
        if (found)
            return *found;
    } else if (value.kind == VALUE_LOOP && key.kind == VALUE_STRING) {
        return loop_attribute(value.loop, key.text);
    } else if (value.kind == VALUE_STRING && value_is_integer(key)) {
        return character_at(run, value.text, key.integer);
    } else if (value.kind == VALUE_LIST && value_is_integer(key)) {
        int64_t count = (int64_t)value.list.count;
        if (key.integer >= -count && key.integer < count)
            return value.list.items[key.integer < 0 ? key.integer + count : key.integer];
    }
    return value_undefined(key.kind == VALUE_STRING ? key.text : span_of("an item"));
}

struct value get_attribute(struct run *run, struct value value, struct span name)
{
    struct value method = find_method(run, value, name);
    return method.kind != VALUE_UNDEFINED ? method : find_item(run, value, value_string(name));
}

struct value get_item(struct run *run, struct value value, struct value key)
{
    struct value item = find_item(run, value, key);
    if (item.kind == VALUE_UNDEFINED && key.kind == VALUE_STRING)
        return find_method(run, value, key.text);
    return item;
}

/* ---- Slices */

static int64_t slice_bound(struct run *run, struct value bound, int64_t count, bool backward,
                           int64_t fallback)
{
    if (bound.kind == VALUE_NONE)
        return fallback;
    int64_t index = value_as_integer(run, bound);
    if (index < 0)
        index += count;
    return MAX(-(int64_t)backward, MIN(index, count - backward));
}

static size_t skip_characters(struct span text, size_t at, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        unicode_next(text, &at);
    return at;
}

struct value get_slice(struct run *run, struct value value, struct value start, struct value stop,
                       struct value step)
{
    if (!is_sequence(value))
        value_refuse(run, value, "a string or a list to slice");
    bool is_text = value.kind == VALUE_STRING;
    run_spend(run, is_text ? value.text.length / 2 : 0);
    int64_t count = (int64_t)(is_text ? unicode_count(value.text) : value.list.count);
    int64_t stride = step.kind == VALUE_NONE ? 1 : value_as_integer(run, step);
    if (stride == 0)
        run_fail(run, ERR_INVALID, "a slice's step cannot be zero");
    stride = MAX(-count - 1, MIN(stride, count + 1));
    bool backward = stride < 0;
    int64_t first = slice_bound(run, start, count, backward, backward ? count - 1 : 0);
    int64_t end = slice_bound(run, stop, count, backward, backward ? -1 : count);

    if (is_text && stride == 1) {
        size_t from = skip_characters(value.text, 0, first);
        return value_string(
            span_part(value.text, from, skip_characters(value.text, from, end - first)));
    }
    if (stride == 1 && first < end) {
        size_t length = (size_t)(end - first);
        return value_list((struct list){value.list.items + first, length, length}, value.flavor);
    }
    struct list items = value_items(run, value);
    struct list chosen = {0};
    for (int64_t i = first; backward ? i > end : i < end; i += stride)
        list_add(run, &chosen, items.items[i]);
    return is_text ? value_string(text_join(run, chosen, span_of("")))
                   : value_list(chosen, value.flavor);
}
