/* jinja.h - the part of Jinja that chat templates use, set up as transformers sets it up:
 * trim_blocks and lstrip_blocks on, no escaping, and values that can't be changed.
 *
 * A template comes with an adapter and is not trusted. It reaches nothing but its variables and the
 * clock, and its depth, work, memory and output are bounded.
 */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/json/json.h"
#include "text/unicode.h"

struct jinja;

/* ERR_UNSUPPORTED names a statement, filter or test that this engine lacks. */
bool jinja_parse(struct span source, struct jinja **out, struct error *err);

/* Appends the output, or on failure nothing. Any number of threads may render one template. */
bool jinja_render(const struct jinja *jinja, const json_t *variables, struct buffer *out,
                  struct error *err);

/* NULL is allowed. */
void jinja_free(struct jinja *jinja);
