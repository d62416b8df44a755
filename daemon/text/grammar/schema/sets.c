/* sets.c - arrays with uniqueItems, whose items automaton/sets.c keeps apart. */
#include "base/size.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema/parts.h"

/* One spelling for each value. A fraction has at most the 15 digits that a double tells apart. */
#define PLAIN_SCALAR "true|false|null|0|-?[1-9][0-9]{0,18}|-?(0|[1-9][0-9]{0,8})\\.[0-9]{0,5}[1-9]"

static const struct rule *plain_scalar_rule(struct compiler *compiler, bool is_gemma)
{
    struct rules *rules = compiler->rules;
    struct characters all = {0};
    if (is_gemma) /* It has no escapes, and a NUL ends each of a set's used items. */
        characters_add(&all, 0, 0);
    characters_invert(&all);
    const struct rule *quote = rule_text(rules, is_gemma ? GEMMA_QUOTE : "\""), *others = NULL;
    const struct rule *text =
        rule_repeat(rules, characters_rule(rules, &all, is_gemma ? SPELLING_PLAIN : SPELLING_JSON),
                    0, UNBOUNDED);
    pattern_compile(rules, span_of(PLAIN_SCALAR), SPELLING_PLAIN, &others, &compiler->error);
    return rule_either(rules, RULE_SERIES(rules, quote, text, quote), others);
}

static bool is_listed(const struct demand *demand)
{
    for (uint32_t i = 0; i < demand->count; i++)
        if (json_field(demand->parts[i], "enum") || json_object_get(demand->parts[i], "const"))
            return true;
    return false;
}

const struct rule *set_items_rule(struct compiler *compiler, struct demand item,
                                  struct count_range count, const struct rule *separator)
{
    unsigned types = demand_types(compiler, &item), described = demand_described_types(&item);
    bool wants_container =
        types == TYPE_ANY && described && !(described & ~(TYPE_ARRAY | TYPE_OBJECT));
    if (item.impossible)
        return NULL;
    demand_add_new(compiler, &item,
                   json_pack("{s:[ssss]}", "type", "string", "number", "boolean", "null"));
    const struct rule *parts[] = {wants_container ? NULL : demand_rule(compiler, &item),
                                  plain_scalar_rule(compiler, item.notation == NOTATION_GEMMA)};
    if (!parts[0] && (types & (TYPE_ARRAY | TYPE_OBJECT)))
        refuse(compiler,
               "uniqueItems is supported for strings, numbers, booleans and null, not for "
               "arrays or objects");
    /* A listed value has one spelling already, which may be another than the plain one. */
    const struct machine *machine =
        compiler_machine(compiler, parts, is_listed(&item) ? 1 : 2, (struct alphabet){0});
    if (!machine || machine->states[0].texts < MAX(count.fewest, 1))
        return NULL;
    compiler->rules->has_sets = true;
    return rules_add(compiler->rules, (struct rule){.kind = RULE_SET,
                                                    .first = separator,
                                                    .fewest = count.fewest,
                                                    .most = count.most,
                                                    .machine = machine});
}
