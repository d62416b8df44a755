/* source.c - compiles each kind of source to rules. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/machine/machine.h"
#include "text/grammar/parts.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema/schema.h"

static struct span text_of(const json_t *string)
{
    return (struct span){json_string_value(string), json_string_length(string)};
}

static bool compile_regex(struct rules *rules, const json_t *regex, const struct rule **out,
                          struct error *err)
{
    if (!json_is_string(regex))
        return fail(err, ERR_INVALID, "a regex must be a string");
    if (!pattern_compile(rules, text_of(regex), SPELLING_PLAIN, out, err))
        return false;
    int64_t work_left = MAX_GRAMMAR_WORK;
    if (*out && (*out)->has_assertions) {
        struct alphabet alphabet = {.characters = true, .spelling = SPELLING_PLAIN};
        const struct machine *machine = machine_new(rules, out, 1, alphabet, &work_left);
        *out = rule_machine(rules, machine, 0, UNBOUNDED, &work_left);
    }
    return work_left >= 0 ||
           fail(err, ERR_INVALID, "it is too complex for lookahead or anchors inside it");
}

static bool compile_choice(struct rules *rules, const json_t *choices, const struct rule **out,
                           struct error *err)
{
    size_t count = json_array_size(choices);
    bool ok = count > 0;
    struct span *texts = xcalloc(count + 1, sizeof *texts);
    for (size_t i = 0; i < count; i++) {
        texts[i] = text_of(json_array_get(choices, i));
        ok &= texts[i].data != NULL;
    }
    if (ok)
        *out = rule_one_of(rules, texts, count);
    free(texts);
    return ok || fail(err, ERR_INVALID, "the choices must be an array of at least one string");
}

static bool compile_schema(struct rules *rules, const json_t *schema, const struct rule **out,
                           struct error *err)
{
    int64_t work_left = MAX_GRAMMAR_WORK;
    return schema_compile(rules, schema, NOTATION_JSON, &work_left, out, err);
}

bool source_compile(struct rules *rules, struct grammar_source source, const struct rule **out,
                    struct error *err)
{
    static bool (*const compilers[])(struct rules *, const json_t *, const struct rule **,
                                     struct error *) = {
        [GRAMMAR_SCHEMA] = compile_schema, [GRAMMAR_REGEX] = compile_regex,
        [GRAMMAR_CHOICE] = compile_choice, [GRAMMAR_LIST] = compile_list,
        [GRAMMAR_MARKED] = compile_marked,
    };
    if (!compilers[source.kind](rules, source.value, out, err))
        return false;
    const struct rule *lead = rule_empty();
    if (source.lead && !pattern_compile(rules, span_of(source.lead), SPELLING_PLAIN, &lead, err))
        return false;
    *out = source.lead ? rule_then(rules, lead, *out) : *out;
    if (rules_are_full(rules))
        return fail(err, ERR_INVALID, "it is too complex; make it smaller");
    return *out || fail(err, ERR_INVALID, "no text satisfies it");
}
