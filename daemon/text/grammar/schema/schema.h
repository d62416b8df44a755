/* schema.h - a JSON schema as rules.
 *
 * Every text that the rules match is valid under the schema. They match only one layout of each
 * value: members in the order declared, and a bounded amount of space. A keyword that would not be
 * enforced is refused by name. docs/structured-output.md lists both kinds.
 */
#pragma once

#include "base/json/json.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema/notation.h"

/* On success *out is possible: a schema that no value satisfies is an error. The work is
 * taken from *work_left. */
bool schema_compile(struct rules *rules, const json_t *schema, enum notation notation,
                    int64_t *work_left, const struct rule **out, struct error *err);
