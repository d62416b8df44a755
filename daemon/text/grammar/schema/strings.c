/* strings.c - strings by length, pattern and format. */
#include <string.h>

#include "base/digest.h"
#include "base/memory.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema/parts.h"
#include "text/tokenizer/config.h"

#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|([0-9]{2}" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" CLOCK ")"
#define ISO_TIME CLOCK "(:[0-5][0-9](\\.[0-9]{1,9})?)?(Z|[+-]" CLOCK ")?"
#define AMOUNT "[0-9]{1,6}"
#define HOURS "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define DAYS "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,28}[a-zA-Z0-9])?"
#define DOMAIN "(" LABEL "\\.){1,4}[a-zA-Z]{2,16}"
#define UUID(version) "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}$"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define GROUP HEX "{1,4}"
#define IPV6 \
    "((" GROUP ":){7}" GROUP "|(" GROUP "(:" GROUP "){0,3})?::(" GROUP "(:" GROUP "){0,2})?)"
#define IPV4_INTERFACE IPV4 "/([12]?[0-9]|3[0-2])"
#define IPV6_INTERFACE IPV6 "/([1-9]?[0-9]|1[01][0-9]|12[0-8])"
#define EMAIL "[a-zA-Z0-9_%+-]{1,30}(\\.[a-zA-Z0-9_%+-]{1,16}){0,2}@" DOMAIN
#define BASE64(digit) "^(" digit "{4})*(" digit "{2}==|" digit "{3}=)?$"
#define WITHOUT(mark) "^(?![\\s\\S]*" mark ")"
#define URI_CHARACTER "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%" HEX "{2})"

/* A pattern may leave out rare forms, such as leap seconds. Without one, any string will do. */
static const struct {
    const char *name;
    const char *pattern;
} formats[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" AMOUNT "W)$"},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
    {"uuid1", UUID("1")},
    {"uuid3", UUID("3")},
    {"uuid4", UUID("4")},
    {"uuid5", UUID("5")},
    {"uuid6", UUID("6")},
    {"uuid7", UUID("7")},
    {"uuid8", UUID("8")},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    {"ipv4interface", "^" IPV4_INTERFACE "$"},
    {"ipv6interface", "^" IPV6_INTERFACE "$"},
    {"ipvanyinterface", "^(" IPV4_INTERFACE "|" IPV6_INTERFACE ")$"},
    {"hostname", "^(" LABEL "\\.){0,5}" LABEL "$"},
    {"email", "^" EMAIL "$"},
    {"name-email", "^[a-zA-Z]{1,30}( [a-zA-Z]{1,30}){0,3} <" EMAIL ">$"},
    {"base64", BASE64("[a-zA-Z0-9+/]")},
    {"base64url", BASE64("[a-zA-Z0-9_-]")},
    {"fraction", "^-?[0-9]{1,19}(/[1-9][0-9]{0,18})?$"},
    {"uri", "^[a-z][a-z0-9+.-]{0,15}://(" DOMAIN "|localhost)(:[1-9][0-9]{0,3})?([/?]" URI_CHARACTER
            "{0,500})?(#" URI_CHARACTER "{0,100})?$"},
    {"password", NULL},
    {"binary", NULL},
    {"path", NULL},
    {"file-path", NULL},
    {"directory-path", NULL},
};

/* zod names these formats for ISO 8601's times too, which may lack the seconds and the offset. */
static const char *iso_pattern(const char *format, const char *otherwise)
{
    return strcmp(format, "time") == 0        ? "^" ISO_TIME "$"
           : strcmp(format, "date-time") == 0 ? "^" DATE "T" ISO_TIME "$"
                                              : otherwise;
}

/* All that a string has to match. */
struct patterns {
    struct span texts[2 * MAX_DEMAND_PARTS + 1];
    size_t count;
    bool has_format, has_own;
    bool is_raw; /* it is written without escapes, and a pattern keeps out the mark that ends it */
};

static void add_pattern(struct patterns *patterns, struct span text)
{
    for (size_t i = 0; i < patterns->count; i++)
        if (span_compare(patterns->texts[i], text) == 0)
            return;
    patterns->texts[patterns->count++] = text;
}

static struct patterns patterns_of(struct compiler *compiler, const struct demand *demand,
                                   bool iso_times)
{
    struct patterns patterns = {0};
    for (uint32_t i = 0; i < demand->count && !demand->rough; i++)
        if (json_field(demand->parts[i], "pattern"))
            add_pattern(&patterns, span_of_json(json_field(demand->parts[i], "pattern")));
    patterns.has_own = patterns.count > 0;

    for (uint32_t i = 0; i < demand->count && !demand->rough; i++) {
        const char *name = json_string_value(json_field(demand->parts[i], "format"));
        size_t at = 0;
        while (name && at < COUNT_OF(formats) && strcmp(formats[at].name, name) != 0)
            at++;
        /* zod gives its own checks names such as starts_with, and a pattern that defines them. */
        if (at == COUNT_OF(formats) && !patterns.has_own)
            refuse(compiler, "the format '%.40s' is not supported; use a pattern", name);
        if (name && at < COUNT_OF(formats) && formats[at].pattern) {
            const char *pattern = formats[at].pattern;
            add_pattern(&patterns, span_of(iso_times ? iso_pattern(name, pattern) : pattern));
            patterns.has_format = true;
        }
    }
    patterns.is_raw = demand->notation == NOTATION_GEMMA || demand->notation == NOTATION_XML_TEXT;
    if (patterns.is_raw)
        add_pattern(&patterns,
                    span_of(demand->notation == NOTATION_GEMMA ? WITHOUT("<\\|\"\\|>")
                                                               : WITHOUT(XML_VALUE_END)));
    return patterns;
}

static const struct rule *pattern_rule(struct compiler *compiler, struct span pattern)
{
    const struct rule *rule = NULL;
    struct error problem;
    if (!compiler_spend(compiler, pattern.length))
        return NULL;
    if (pattern_compile(compiler->rules, pattern, SPELLING_JSON, &rule, &problem))
        return rule;
    refuse(compiler, "%s", problem.message);
    return NULL;
}

/* A schema often has many strings of one kind, so their machine is made once. */
static const struct machine *machine_of(struct compiler *compiler, const struct patterns *patterns)
{
    struct hasher *hasher = hasher_new();
    for (const struct span *text = patterns->texts; text < patterns->texts + patterns->count;
         text++) {
        compiler_spend(compiler, text->length / 16);
        hasher_add(hasher, &text->length, sizeof text->length);
        hasher_add(hasher, text->data, text->length);
    }
    hasher_add(hasher, &patterns->is_raw, sizeof patterns->is_raw);
    struct digest key = hasher_finish(hasher);
    const struct machine *machine = table_get(&compiler->machines, &key, sizeof key);
    if (machine)
        return machine;

    const struct rule *parts[COUNT_OF(patterns->texts)];
    for (size_t i = 0; i < patterns->count; i++)
        parts[i] = pattern_rule(compiler, patterns->texts[i]);
    machine = compiler_machine(
        compiler, parts, patterns->count,
        (struct alphabet){.characters = true,
                          .spelling = patterns->is_raw ? SPELLING_PLAIN : SPELLING_JSON});
    if (machine)
        table_put(&compiler->machines, rules_keep(compiler->rules, &key, sizeof key), sizeof key,
                  (void *)machine);
    return machine;
}

static bool format_contradicts_pattern(struct compiler *compiler, const struct patterns *patterns)
{
    if (compiler->error.code || !patterns->has_format || !patterns->has_own)
        return false;
    const struct machine *machine = machine_of(compiler, patterns);
    return machine && machine->states[0].texts == 0;
}

static const struct rule *content_rule(struct compiler *compiler, const struct patterns *patterns,
                                       struct count_range length)
{
    struct rules *rules = compiler->rules;
    if (patterns->count == 0)
        return rule_repeat(rules, any_character_rule(rules, SPELLING_JSON), length.fewest,
                           length.most);
    if (patterns->count == 1 &&
        !patterns->is_raw) { /* Most need no machine, which is far more work. */
        const struct rule *rule = pattern_rule(compiler, patterns->texts[0]);
        if (pattern_limit_length(rules, &rule, length.fewest, length.most))
            return rule;
    }
    const struct rule *rule = rule_machine(rules, machine_of(compiler, patterns), length.fewest,
                                           length.most, compiler->work_left);
    return compiler_spend(compiler, 0) ? rule : NULL;
}

const struct rule *string_rule(struct compiler *compiler, const struct demand *demand)
{
    struct count_range length = demand_counts(demand, "minLength", "maxLength");
    struct patterns patterns = patterns_of(compiler, demand, false);
    if (length.fewest > length.most)
        return NULL;
    if (format_contradicts_pattern(compiler, &patterns))
        patterns = patterns_of(compiler, demand, true);
    /* The format's pattern has only its common forms, so a valid string may exist all the same. */
    if (format_contradicts_pattern(compiler, &patterns))
        refuse(compiler, "no common form of the format matches the pattern; leave the format out");
    if (compiler->error.code)
        return NULL;
    const struct rule *quote =
        rule_text(compiler->rules, !patterns.is_raw                     ? "\""
                                   : demand->notation == NOTATION_GEMMA ? GEMMA_QUOTE
                                                                        : "");
    return RULE_SERIES(compiler->rules, quote, content_rule(compiler, &patterns, length), quote);
}
