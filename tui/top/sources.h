/* sources.h - what the console wants to know, and what each answer does to it. */
#pragma once

#include "tui/top/console.h"

#define WINDOW_S 60    /* of the swap figures and the graphs */
#define USAGE_HOURS 24 /* of the tenants' figures */

const char *source_path(enum source source);

/* How long after it was asked the same question may be repeated, if that is more than a round. */
int64_t source_rest_us(enum source source);

/* The arguments of the question as it stands now, or NULL when nothing on screen needs it. */
json_t *source_question(const struct console *console, enum source source);

/* Whether a question differs from the last because the user changed something, so that it should
 * not wait for the next round. */
bool source_is_urgent(const struct console *console, enum source source, const json_t *question,
                      const json_t *last_asked);

/* Takes the reply, which is NULL after an error. One to an outdated question is dropped. */
void source_answer(struct console *console, enum source source, json_t *question, json_t *reply,
                   const struct error *err);

/* The latest reply, unless it is to a question that no longer stands. */
const json_t *source_current(const struct console *console, enum source source);
