/* calls.c - the grammars of tool calls: GRAMMAR_LIST and GRAMMAR_MARKED. */
#include "base/memory.h"
#include "text/grammar/parts.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema/schema.h"
#include "text/tokenizer/config.h"

/* Between a marker and its item, so that the item has to come. */
#define MAX_FILLER 8
#define MAX_ITEMS_WORK (INT64_C(4) * MAX_GRAMMAR_WORK)

static struct span text_at(const json_t *object, const char *key)
{
    return span_of_json(json_field(object, key));
}

static const struct rule *literal(struct rules *rules, const json_t *object, const char *key)
{
    return rule_span(rules, text_at(object, key));
}

static bool compile_items(struct rules *rules, const json_t *source, const struct rule **any,
                          struct error *err)
{
    const json_t *items = json_field(source, "items");
    int64_t work_left = MAX_ITEMS_WORK;
    enum notation notation = (enum notation)json_integer_value(json_field(source, "notation"));
    const struct rule *middle = rule_empty();
    if (json_field(source, "middle") &&
        !pattern_compile(rules, text_at(source, "middle"), SPELLING_PLAIN, &middle, err))
        return false;
    *any = NULL;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        const struct rule *value;
        if (!schema_compile(rules, json_field(item, "schema"), notation, &work_left, &value, err))
            return fail_context(err, "%.64s", text_at(item, "name").data);
        *any = rule_either(rules, *any,
                           RULE_SERIES(rules, literal(rules, item, "before"), middle, value,
                                       literal(rules, item, "after")));
    }
    return true;
}

bool compile_list(struct rules *rules, const json_t *list, const struct rule **out,
                  struct error *err)
{
    const struct rule *any, *lead, *answer_lead, *answer = NULL;
    const json_t *schema = json_field(list, "answer");
    int64_t work_left = MAX_GRAMMAR_WORK;
    if (!compile_items(rules, list, &any, err) ||
        !pattern_compile(rules, text_at(list, "lead"), SPELLING_PLAIN, &lead, err) ||
        !pattern_compile(rules, text_at(list, "answer_lead"), SPELLING_PLAIN, &answer_lead, err) ||
        (schema && !schema_compile(rules, schema, NOTATION_JSON, &work_left, &answer, err)))
        return false;
    const struct rule *more =
        rule_repeat(rules, rule_then(rules, literal(rules, list, "separator"), any), 0,
                    json_is_true(json_field(list, "several")) ? UNBOUNDED : 0);
    const struct rule *calls = RULE_SERIES(rules, lead, literal(rules, list, "open"), any, more,
                                           literal(rules, list, "close"));
    *out = rule_either(rules, calls, rule_then(rules, answer_lead, answer));
    return true;
}

/* ---- Items amid free text */

/* One byte that is among these, or one that is not. */
static const struct rule *byte_rule(struct rules *rules, struct span bytes, bool among)
{
    struct rule rule = {.kind = RULE_BYTE};
    for (size_t i = 0; i < bytes.length; i++)
        rule.bytes.words[(uint8_t)bytes.data[i] / 64] |= 1ULL << (uint8_t)bytes.data[i] % 64;
    for (size_t i = 0; i < COUNT_OF(rule.bytes.words) && !among; i++)
        rule.bytes.words[i] ^= UINT64_MAX;
    return rules_add(rules, rule);
}

struct free_text {
    const struct rule *text;   /* from a place that is in no marker */
    const struct rule *begin;  /* from a marker's first byte */
    const struct rule *marked; /* from a marker's end */
};

/* The end, or a byte that is none of those expected. The first of them begins another marker. */
static const struct rule *astray_rule(struct rules *rules, const struct free_text *ways,
                                      struct span expected)
{
    const struct rule *other = rule_then(rules, byte_rule(rules, expected, false), ways->text);
    return rule_optional(rules, rule_either(rules, other, ways->begin));
}

/* The marker's second byte, and what may follow that. */
static const struct rule *marker_rest_rule(struct rules *rules, const struct free_text *ways,
                                           struct span marker)
{
    const struct rule *rest = ways->marked;
    for (size_t at = marker.length - 1; at > 1; at--) {
        struct span expected = {(char[]){marker.data[0], marker.data[at]}, 2};
        rest = rule_either(rules, astray_rule(rules, ways, expected),
                           rule_then(rules, rule_span(rules, span_part(marker, at, at + 1)), rest));
    }
    return rule_then(rules, rule_span(rules, span_part(marker, 1, 2)), rest);
}

/* Any bytes up to an end, or up to the first marker and then `marked`. The marker's first byte
 * occurs only once in it, so after a mismatch only the present byte can start another. The other
 * spelling is empty, or shares only that byte. */
static const struct rule *free_text_rule(struct rules *rules, struct span marker, struct span other,
                                         const struct rule *marked)
{
    if (marker.length == 0)
        return rule_repeat(rules, rule_bytes(rules, 0, UINT8_MAX), 0, UNBOUNDED);
    struct rule *text = rule_alias(rules), *begun = rule_alias(rules);
    if (!text || !begun)
        return NULL;
    struct span first = span_part(marker, 0, 1);
    struct free_text ways = {text, rule_then(rules, rule_span(rules, first), begun), marked};
    char expected[] = {marker.data[0], marker.data[1], (other.length ? other : marker).data[1]};
    const struct rule *rest =
        rule_either(rules, marker_rest_rule(rules, &ways, marker),
                    other.length ? marker_rest_rule(rules, &ways, other) : NULL);
    text->first = astray_rule(rules, &ways, first);
    begun->first = rule_either(
        rules, astray_rule(rules, &ways, (struct span){expected, sizeof expected}), rest);
    return text;
}

/* The first byte of free text that follows an item. An object there would be read as another. */
static const struct rule *text_start_rule(struct rules *rules, const json_t *source)
{
    struct buffer taken = {0};
    buffer_printf(&taken, "{%s%.1s%.1s", text_at(source, "filler").data,
                  text_at(source, "marker").data, text_at(source, "closer").data);
    const struct rule *rule = byte_rule(rules, span_of_buffer(&taken), false);
    buffer_free(&taken);
    return rule;
}

bool compile_marked(struct rules *rules, const json_t *source, const struct rule **out,
                    struct error *err)
{
    const struct rule *any, *opening, *other = NULL;
    int64_t work_left = MAX_GRAMMAR_WORK;
    if (!compile_items(rules, source, &any, err) ||
        !pattern_compile(rules, text_at(source, "opening"), SPELLING_PLAIN, &opening, err) ||
        (json_field(source, "other") && !schema_compile(rules, json_field(source, "other"),
                                                        NOTATION_JSON, &work_left, &other, err)))
        return false;
    struct span marker = text_at(source, "marker"), other_marker = text_at(source, "other_marker");
    struct rule *between = rule_alias(rules);
    if (!between)
        return true; /* The rules are full, which the caller reports. */

    struct span fill = text_at(source, "filler");
    const struct rule *filler = fill.length ? byte_rule(rules, fill, true) : NULL;
    const struct rule *item = RULE_SERIES(rules, opening, any, between);
    const struct rule *marked = rule_then(rules, rule_repeat(rules, filler, 0, MAX_FILLER), item);
    const struct rule *text = free_text_rule(rules, marker, other_marker, marked);
    const struct rule *ways[] = {
        rule_empty(),
        json_is_true(json_field(source, "each_marked")) ? NULL : item,
        rule_then(rules, filler, between),
        marker.length ? rule_then(rules, rule_span(rules, marker), marked) : NULL,
        other_marker.length ? rule_then(rules, rule_span(rules, other_marker), marked) : NULL,
        text_at(source, "closer").length
            ? rule_then(rules, literal(rules, source, "closer"), between)
            : NULL,
        rule_then(rules, rule_either(rules, text_start_rule(rules, source), other), text),
    };
    for (size_t i = 0; i < COUNT_OF(ways); i++)
        between->first = rule_either(rules, between->first, ways[i]);
    *out = marker.length ? text : between;
    return rules_settle(rules) || fail(err, ERR_INVALID, "it is too complex; make it smaller");
}
