/* eval.h - the part that an evaluation has in `promote`. */
#pragma once

#include "tui/cli/command.h"

/* Without --if-better it does nothing. With it, it fails unless the version is better than the live
 * one, and else ties the promotion's `body` to the two that were compared. Under --json, *evidence
 * is then what to add to the reply, and otherwise NULL. */
bool check_if_better(struct invocation *invocation, json_t *body, json_t **evidence,
                     struct error *err);
