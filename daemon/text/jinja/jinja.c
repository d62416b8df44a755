#include "text/jinja/jinja.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/utf8.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/parse/parser.h"

#define SOURCE_LIMIT_BYTES MIB

struct jinja {
    struct run parse; /* its memory holds the tree */
    struct span source;
    const struct node *body;
};

static void parse(struct run *run, void *context)
{
    struct jinja *jinja = context;
    jinja->body = parse_template(run, jinja->source);
}

bool jinja_parse(struct span source, struct jinja **out, struct error *err)
{
    if (source.length > SOURCE_LIMIT_BYTES)
        return fail(err, ERR_TOO_LARGE, "the template is larger than %s",
                    size_text(SOURCE_LIMIT_BYTES).text);
    if (!utf8_is_valid(source.data, source.length))
        return fail(err, ERR_INVALID, "the template is not UTF-8");
    struct jinja *jinja = xcalloc(1, sizeof *jinja);
    jinja->source = source;
    if (!run_guarded(&jinja->parse, parse, jinja, err)) {
        jinja_free(jinja);
        return false;
    }
    *out = jinja;
    return true;
}

struct rendering {
    const struct node *body;
    const json_t *variables;
};

static void render(struct run *run, void *context)
{
    const struct rendering *rendering = context;
    struct scope *scope = scope_new(run, NULL);
    scope->variables = *value_from_json(run, rendering->variables).dict;
    execute(run, scope, rendering->body);
}

bool jinja_render(const struct jinja *jinja, const json_t *variables, struct buffer *out,
                  struct error *err)
{
    if (!json_is_object(variables))
        return fail(err, ERR_INVALID, "a template's variables must be an object");
    struct run run = {0};
    struct rendering rendering = {jinja->body, variables};
    bool ok = run_guarded(&run, render, &rendering, err);
    if (ok)
        buffer_append(out, run.output.data, run.output.length);
    run_free(&run);
    return ok;
}

void jinja_free(struct jinja *jinja)
{
    if (!jinja)
        return;
    run_free(&jinja->parse);
    free(jinja);
}
